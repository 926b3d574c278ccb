# The identity of the controller, wherever it runs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [account.yaml, rbac.yaml]
