# It does not expire. Deleting the Secret revokes it.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: okdctl-bastion
  namespace: okdctl
  annotations: { kubernetes.io/service-account.name: okdctl-controller }
