# The controller as a pod. Put in your image, and the name under which nodes reach the Service.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../access, controller.yaml]
images:
  - { name: okdctl-controller, newName: registry.example.com/okdctl-controller, newTag: 0.1.0 }
configMapGenerator:
  - name: okdctl-controller
    namespace: okdctl
    literals:
      - OKDCTL_ADVERTISE=okdctl.example.com
      - OKDCTL_LOG_FORMAT=json
