# The server lives in one namespace and its jobs in another, so that the right to create Pods gives
# it no way to its own namespace's Secrets and volumes.
apiVersion: v1
kind: Namespace
metadata:
  name: dibs
---
apiVersion: v1
kind: Namespace
metadata:
  name: dibs-jobs
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dibs
  namespace: dibs
---
# The nodes, and what other Pods hold on them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dibs
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dibs
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dibs}
subjects:
  - {kind: ServiceAccount, name: dibs, namespace: dibs}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dibs
  namespace: dibs-jobs
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Optional: `dibs run -i`, `attach`, `exec` and `forward`. A WebSocket needs get, and newer
  # releases of Kubernetes ask for create too.
  - apiGroups: [""]
    resources: [pods/attach, pods/exec, pods/portforward]
    verbs: [get, create]
  # A job's variables and config files, and a gang's name in DNS. Neither is ever read back.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dibs
  namespace: dibs-jobs
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dibs}
subjects:
  - {kind: ServiceAccount, name: dibs, namespace: dibs}
