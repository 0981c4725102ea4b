# Values for the chart Zero to JupyterHub. First apply rights.yaml and network-policy.yaml in the hub's namespace.
singleuser:
  serviceAccountName: hpc-session
  networkPolicy:
    ingress:
      - from:
          - podSelector: {matchLabels: {app.kubernetes.io/name: hpc-session}}
        ports: [{port: 40000, endPort: 40099}]
    egress:
      # CHANGE THIS to the API server's own address and port: `kubectl get endpointslice kubernetes -n default`.
      - to: [{ipBlock: {cidr: 192.0.2.1/32}}]
        ports: [{port: 443}]
  extraFiles:
    hpc-session:
      mountPath: /etc/hpc-session/config.toml
      stringData: |
        [defaults]
        gpus_per_node = 4  # CHANGE THIS to what your GPU nodes have
        port_range = "40000-40099"
        max_time = "8h"
