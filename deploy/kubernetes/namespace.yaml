apiVersion: v1
kind: Namespace
metadata:
  name: lifestream
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Pods here can be reached by each other, and by `kubectl port-forward`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: same-namespace-only
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
