apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: okdctl-controller }
rules:
  # The UID of kube-system ties the controller's state to one cluster.
  - { apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get] }
  # Follow, label, cordon and remove Nodes.
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, delete] }
  # Drain. Only --disable-eviction deletes pods.
  - { apiGroups: [""], resources: [pods], verbs: [list, watch, delete] }
  - { apiGroups: [""], resources: [pods/eviction], verbs: [create] }
  - { apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list] }
  # Why the network's pods are missing. Which of its namespaces exist differs by cluster, so a Role will not do.
  - { apiGroups: [""], resources: [events], verbs: [list] }
  # The images that `join --stage` pulls.
  - { apiGroups: [apps], resources: [daemonsets], verbs: [list] }
  # Kubelets' certificates.
  - { apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, list, watch, create] }
  - { apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [update] }
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kube-apiserver-client-kubelet, kubernetes.io/kubelet-serving]
    verbs: [approve]
  # The release, the proxy, and the names and addresses that no kubelet may claim.
  - { apiGroups: [config.openshift.io], resources: [clusterversions], resourceNames: [version], verbs: [get] }
  - apiGroups: [config.openshift.io]
    resources: [infrastructures, networks, proxies]
    resourceNames: [cluster]
    verbs: [get]
  - { apiGroups: [networking.k8s.io], resources: [servicecidrs], resourceNames: [kubernetes], verbs: [get] }
  # What each pool's nodes should have. A MachineConfig holds the pull secret.
  - { apiGroups: [machineconfiguration.openshift.io], resources: [machineconfigpools], verbs: [list] }
  - { apiGroups: [machineconfiguration.openshift.io], resources: [machineconfigs], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: okdctl-controller }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: okdctl-controller }
subjects: [{ kind: ServiceAccount, name: okdctl-controller, namespace: okdctl }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: okdctl-controller, namespace: kube-system }
rules:
  # The CAs of the API server and of the Machine Config Server.
  - { apiGroups: [""], resources: [configmaps], resourceNames: [kube-root-ca.crt, root-ca], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: okdctl-controller, namespace: kube-system }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: okdctl-controller }
subjects: [{ kind: ServiceAccount, name: okdctl-controller, namespace: okdctl }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: okdctl-controller, namespace: openshift-machine-config-operator }
rules:
  # The Machine Config Server's CA after a rotation, and the daemon's image.
  - { apiGroups: [""], resources: [configmaps], resourceNames: [machine-config-server-ca], verbs: [get] }
  - { apiGroups: [apps], resources: [daemonsets], resourceNames: [machine-config-daemon], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: okdctl-controller, namespace: openshift-machine-config-operator }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: okdctl-controller }
subjects: [{ kind: ServiceAccount, name: okdctl-controller, namespace: okdctl }]
