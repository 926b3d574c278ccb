# The lab's controller is one on a bastion that may probe kubelets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../../deploy/kubernetes/bastion]
components: [../../../../deploy/kubernetes/components/kubelet-probe]
