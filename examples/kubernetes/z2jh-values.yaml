# Values for the chart Zero to JupyterHub. First apply rights.yaml and network-policy.yaml in the hub's namespace.
singleuser:
  serviceAccountName: hpc-session
  # That takes a privileged container, which the level "baseline" forbids. The network policies block the same address.
  cloudMetadata: {blockWithIptables: false}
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
        max_gpus_per_pod = 4  # CHANGE THIS to what your GPU nodes have
        port_range = "40000-40099"
        max_time = "8h"
