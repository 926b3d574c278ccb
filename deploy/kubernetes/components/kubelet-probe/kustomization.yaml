# Lets the controller test that the API server reaches a kubelet. It opens the whole kubelet API, exec included.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rbac.yaml]
