# For a controller outside the cluster. bastion-kubeconfig makes its kubeconfig from this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../access, token.yaml]
