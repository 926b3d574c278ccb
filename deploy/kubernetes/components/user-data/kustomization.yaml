# For a cluster that has the Machine Config Server's CA only in its workers' user data.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rbac.yaml]
