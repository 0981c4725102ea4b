# The least that a notebook needs. Apply it in the notebooks' namespace, and run them as this service account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hpc-session
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hpc-session
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}  # only they show that a quota is full
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}  # to see which ones other nodes can mount
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hpc-session
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hpc-session}
subjects:
  - {kind: ServiceAccount, name: hpc-session}
