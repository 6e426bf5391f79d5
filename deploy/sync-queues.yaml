# Only for a server with --sync-queues.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dibs-sync-queues
rules:
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dibs-sync-queues
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dibs-sync-queues}
subjects:
  - {kind: ServiceAccount, name: dibs, namespace: dibs}
