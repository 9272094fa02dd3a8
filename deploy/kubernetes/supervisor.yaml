# A supervisor and its worker on each dedicated node. docs/fleet.md has the node's requirements and the secret.
apiVersion: v1
kind: Namespace
metadata:
  name: sandbox
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sandbox-supervisor
  namespace: sandbox
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sandbox-supervisor
  # A node takes a new build only when its pod is deleted, after it has been drained.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sandbox-supervisor
    spec:
      nodeSelector:
        sandbox-supervisor/dedicated: "true"
      tolerations:
        - key: sandbox-supervisor/dedicated
          operator: Exists
          effect: NoSchedule
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 70
      containers:
        - name: supervisor
          image: sandbox-supervisor:0.1.0
          args: [serve]
          # It mounts, makes cgroups and user namespaces, and sets quotas. So the node runs nothing else.
          securityContext:
            privileged: true
          # No limits: every operation has its own, and a limit here would be shared by them all.
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/sandbox-supervisor}
            - {name: socket, mountPath: /run/sandbox-supervisor}
        - name: worker
          image: sandbox-supervisor:0.1.0
          args:
            - worker
            - --listen=0.0.0.0:7401
            - --name=$(NODE_NAME)
            - --token-file=/secret/token.sha256
            - --tls-cert=/secret/tls.crt
            - --tls-key=/secret/tls.key
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: https, containerPort: 7401, hostPort: 7401}
          readinessProbe:
            httpGet: {path: /ready, port: https, scheme: HTTPS}
            timeoutSeconds: 10
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532 # the image's socketGroup
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: socket, mountPath: /run/sandbox-supervisor, readOnly: true}
            - {name: secret, mountPath: /secret, readOnly: true}
      volumes:
        - name: data
          hostPath: {path: /var/lib/sandbox-supervisor, type: DirectoryOrCreate}
        - name: socket
          emptyDir: {}
        - name: secret
          secret:
            secretName: sandbox-worker
            items:
              - {key: token.sha256, path: token.sha256}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
---
# For the smoke job, which reaches its own node's worker even while that is NO_GO. Gateways go through HAProxy.
apiVersion: v1
kind: Service
metadata:
  name: sandbox-worker
  namespace: sandbox
spec:
  selector:
    app.kubernetes.io/name: sandbox-supervisor
  internalTrafficPolicy: Local
  publishNotReadyAddresses: true
  ports:
    - {name: https, port: 7401, targetPort: https}
