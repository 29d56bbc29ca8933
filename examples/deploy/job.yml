# Boots a signed bundle, and exits with the exit code of its command. Create the key first:
#   kubectl create configmap release-key --from-file=release.pub
apiVersion: batch/v1
kind: Job
metadata:
  name: app
spec:
  backoffLimit: 2
  podFailurePolicy:
    rules:
      # A bad signature or a damaged bundle will not get better, so it is not tried again.
      - action: FailJob
        onExitCodes: { containerName: pull, operator: In, values: [3] }
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30 # must exceed the bundle's stop_timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        runAsGroup: 10000
        fsGroup: 10000
        fsGroupChangePolicy: OnRootMismatch # or each mount would loosen the library's modes
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: pull
          args: [pull, registry.example.com/team/app:latest, --verify-key=/etc/smolpack/release.pub]
          <<: &smolpack
            image: registry.example.com/team/smolpack:v1 # built from the Containerfile in this folder
            env:
              - { name: SMOLPACK_HOME, value: /var/lib/smolpack/home }
            resources:
              requests: { cpu: "1", memory: 1536Mi, ephemeral-storage: 4Gi }
              limits: { memory: 1536Mi, ephemeral-storage: 10Gi } # the guest's RAM, plus room for QEMU
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities:
                drop: [ALL]
            volumeMounts:
              - { name: key, mountPath: /etc/smolpack, readOnly: true }
              - { name: library, mountPath: /var/lib/smolpack }
              - { name: tmp, mountPath: /tmp }
      containers:
        - name: app
          args:
            - boot
            - registry.example.com/team/app:latest
            - --pull=never
            - --verify-key=/etc/smolpack/release.pub
            - --cpus=1 # the default depends on the node's CPUs, and not on the pod's
            - --memory=512
          <<: *smolpack
      volumes:
        - { name: key, configMap: { name: release-key } }
        - { name: library, emptyDir: { sizeLimit: 9Gi } }
        - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
