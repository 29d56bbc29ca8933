# The least that a user of k8s://NAMESPACE/NAME needs. Whoever can create a Job in a namespace can
# read its Secrets, so give machines a namespace of their own:
#   kubectl apply -n team -f role.yml
#   kubectl create rolebinding smolpack -n team --role smolpack --user USER
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: smolpack
rules:
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get] # kubectl opens a WebSocket with GET
