# Proves one dedicated node. The job fails on NO_GO, and its log is the report.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: sandbox-smoke-
  namespace: sandbox
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 600
  template:
    spec:
      restartPolicy: Never
      # Add kubernetes.io/hostname to choose the node.
      nodeSelector:
        sandbox-supervisor/dedicated: "true"
      tolerations:
        - key: sandbox-supervisor/dedicated
          operator: Exists
          effect: NoSchedule
      automountServiceAccountToken: false
      containers:
        - name: smoke
          image: sandbox-supervisor:0.1.0
          args:
            - smoke
            - --json
            - --worker=https://sandbox-worker:7401
            - --token-file=/secret/token
            - --ca-file=/secret/ca.crt
            - --public-key=/keys/trusted-keys.pem
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: secret, mountPath: /secret, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: secret
          secret:
            secretName: sandbox-worker
            items:
              - {key: token, path: token}
              - {key: ca.crt, path: ca.crt}
        - name: keys
          configMap: {name: sandbox-trusted-keys}
