apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-ingress
  namespace: twill-e2e
spec:
  podSelector: {}
  policyTypes: [Ingress]
