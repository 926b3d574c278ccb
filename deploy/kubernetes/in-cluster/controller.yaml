apiVersion: apps/v1
kind: StatefulSet
metadata: { name: okdctl-controller, namespace: okdctl }
spec:
  # One controller holds the lock on its state.
  replicas: 1
  serviceName: okdctl-controller
  selector:
    matchLabels: { app.kubernetes.io/name: okdctl-controller }
  template:
    metadata:
      labels: { app.kubernetes.io/name: okdctl-controller }
    spec:
      serviceAccountName: okdctl-controller
      enableServiceLinks: false
      # Away from the workers that it drains and reboots.
      nodeSelector: { node-role.kubernetes.io/control-plane: "" }
      tolerations:
        - { key: node-role.kubernetes.io/master, operator: Exists, effect: NoSchedule }
        - { key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule }
      # No user or group: OKD gives the pod those of the namespace.
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: controller
          image: okdctl-controller
          envFrom:
            - configMapRef: { name: okdctl-controller }
          env:
            - { name: OKDCTL_METRICS_LISTEN, value: "[::]:7444" }
          ports:
            - { name: api, containerPort: 7443 }
            - { name: metrics, containerPort: 7444 }
          startupProbe: { httpGet: { path: /healthz, port: metrics }, periodSeconds: 2, failureThreshold: 150 }
          livenessProbe: { httpGet: { path: /healthz, port: metrics }, timeoutSeconds: 5 }
          # It waits for the cluster, which a restart would not bring back, so liveness must not ask it.
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 5 }
          resources:
            requests: { cpu: 50m, memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/okdctl-controller }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: okdctl-controller
  namespace: okdctl
  labels: { app.kubernetes.io/name: okdctl-controller }
spec:
  # Agents dial it before their hosts are in the cluster's network.
  type: LoadBalancer
  selector: { app.kubernetes.io/name: okdctl-controller }
  ports:
    - { name: api, port: 7443, targetPort: api }
