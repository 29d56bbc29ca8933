# CNCF Distribution, on a local disk. README.md says how to run it.
version: 0.1
log:
  level: warn
storage:
  filesystem:
    rootdirectory: /var/lib/registry
  delete:
    enabled: true
auth:
  htpasswd:
    realm: smolpack
    path: /etc/registry/htpasswd
http:
  addr: :5000
  relativeurls: true # so that it need not know the name that clients call it by
  draintimeout: 30s
  tls:
    certificate: /etc/registry/tls.crt
    key: /etc/registry/tls.key
    minimumtls: tls1.2
