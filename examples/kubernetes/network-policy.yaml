# Without a policy, workers could reach all that Zero to JupyterHub keeps notebooks from, such as the cloud's metadata.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hpc-session-workers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: hpc-session}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: hpc-session}}
        - podSelector: {matchLabels: {component: singleuser-server}}
  egress:
    - to:
        - podSelector: {matchLabels: {app.kubernetes.io/name: hpc-session}}
        - podSelector: {matchLabels: {component: singleuser-server}}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:  # the internet, for models and data
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 169.254.0.0/16]
