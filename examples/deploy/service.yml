# Runs a signed bundle as a persistent machine whose port 80 is behind a Service. Create the key first:
#   kubectl create configmap release-key --from-file=release.pub
apiVersion: v1
kind: Service
metadata:
  name: app
spec:
  selector: { app: app }
  ports:
    - { port: 80, targetPort: http }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: app
spec:
  serviceName: app
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 360 # more than the longest stop_timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10000
        runAsGroup: 10000
        fsGroup: 10000
        fsGroupChangePolicy: OnRootMismatch # or each mount would loosen the library's modes
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: create
          # The machine is created only if `ps` cannot find it, so a restarted pod keeps its disks.
          command: [sh, -c]
          args:
            - >-
              smolpack ps app >/dev/null 2>&1 ||
              smolpack create registry.example.com/team/app:latest --name app
              --verify-key /etc/smolpack/release.pub --cpus 1 --memory 512 --idle-timeout 0
              -p 0.0.0.0:8080:80
          <<: &smolpack
            image: registry.example.com/team/smolpack:v1 # built from the Containerfile in this folder
            env:
              - { name: SMOLPACK_HOME, value: /var/lib/smolpack/home }
            resources:
              requests: { cpu: "1", memory: 1536Mi }
              limits: { memory: 1536Mi } # the guest's RAM, plus room for QEMU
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
          args: [start, app, --foreground]
          ports:
            - { name: http, containerPort: 8080 }
          readinessProbe:
            httpGet: { port: http }
            periodSeconds: 2
          <<: *smolpack
      volumes:
        - { name: key, configMap: { name: release-key } }
        - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
  volumeClaimTemplates:
    - metadata:
        name: library
      spec:
        accessModes: [ReadWriteOncePod]
        resources:
          requests: { storage: 20Gi }
