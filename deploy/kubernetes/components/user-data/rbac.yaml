apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: okdctl-user-data, namespace: openshift-machine-api }
rules:
  - { apiGroups: [""], resources: [secrets], resourceNames: [worker-user-data, worker-user-data-managed], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: okdctl-user-data, namespace: openshift-machine-api }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: okdctl-user-data }
subjects: [{ kind: ServiceAccount, name: okdctl-controller, namespace: okdctl }]
