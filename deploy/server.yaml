# After rbac.yaml. Put the image that you built from the Dockerfile in place of dibs:latest.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dibs
  namespace: dibs
spec:
  # The database and the logs. SQLite needs a block device, not NFS.
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dibs
  namespace: dibs
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: dibs}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dibs}
    spec:
      serviceAccountName: dibs
      # The Service below would set DIBS_PORT, which the server reads as its own option.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: dibs:latest
          env:
            - {name: DIBS_NAMESPACE, value: dibs-jobs}
            # A job in this Pod could read the service account's token.
            - {name: DIBS_LOCAL_JOBS, value: "false"}
            - {name: DIBS_TOLERATIONS, value: "nvidia.com/gpu:NoSchedule"}
            - {name: DIBS_PORT, value: "8000"}
          ports:
            - {name: https, containerPort: 8000}
          # Not httpGet: until there is a user, the server listens only inside its Pod.
          # On its socket, since the port serves HTTP until then, and HTTPS afterwards.
          startupProbe:
            exec: &alive
              command:
                - python
                - -c
                - &probe |
                  import http.client, os, socket, sys
                  os.chdir(os.environ["DIBS_HOME"])
                  server = http.client.HTTPConnection("localhost")
                  server.sock = socket.socket(socket.AF_UNIX)
                  server.sock.connect("dibs.sock")
                  server.request("GET", sys.argv[1])
                  sys.exit(server.getresponse().status != 200)
                - /healthz
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 900  # an upgrade of the database comes first
          livenessProbe:
            exec: *alive
            timeoutSeconds: 10
            periodSeconds: 20
          readinessProbe:
            exec:
              command: [python, -c, *probe, /readyz]
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/dibs}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: dibs}
---
# It answers, with HTTPS, once there is a user, and DIBS_HOST is 0.0.0.0.
apiVersion: v1
kind: Service
metadata:
  name: dibs
  namespace: dibs
spec:
  selector: {app.kubernetes.io/name: dibs}
  ports:
    - {name: https, port: 8000, targetPort: https}
