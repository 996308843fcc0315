{{- /* The manifest leaves Flannel's rights alone, in case it is applied beside it. */}}
{{- $role := (.Values.twill).manifest | default false | ternary "twill" "flannel" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flannel
  namespace: {{ .Release.Namespace }}
  labels:
    k8s-app: flannel
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels:
    k8s-app: flannel
rules:
  # Leases.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # The agent's own pod names its node where NODE_NAME is not set.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  # What an operator must fix.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # `twill doctor` and `twill policy explain` follow a Service, and `twill
  # connections` names it. domainNames trusts the answers of kube-dns.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  {{- if ne (include "twill.modes" . | fromYaml).networkPolicy "off" }}
  # NetworkPolicy.
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  # ClusterNetworkPolicy, and whether the cluster has its definition.
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusternetworkpolicies.policy.networking.k8s.io]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels:
    k8s-app: flannel
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: flannel
    namespace: {{ .Release.Namespace }}
---
# The cluster's pod networks, where net-conf.json gives none.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: twill-kubeadm-config
  namespace: kube-system
  labels:
    k8s-app: flannel
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config, kube-proxy]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: twill-kubeadm-config
  namespace: kube-system
  labels:
    k8s-app: flannel
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: twill-kubeadm-config
subjects:
  - kind: ServiceAccount
    name: flannel
    namespace: {{ .Release.Namespace }}
