{{- if (.Values.twill).createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace }}
  labels:
    k8s-app: flannel
    # Host networking and host paths are outside the baseline standard.
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
