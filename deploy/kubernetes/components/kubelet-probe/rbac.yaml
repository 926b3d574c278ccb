apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: okdctl-kubelet-probe }
rules:
  - { apiGroups: [""], resources: [nodes/proxy], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: okdctl-kubelet-probe }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: okdctl-kubelet-probe }
subjects: [{ kind: ServiceAccount, name: okdctl-controller, namespace: okdctl }]
