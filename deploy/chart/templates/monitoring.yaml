{{- $monitoring := (.Values.twill).monitoring | default dict }}
{{- $labels := merge dict ($monitoring.labels | default dict) (include "twill.labels" . | fromYaml) }}
{{- if $monitoring.podMonitor }}
{{- if not (dig "healthz" (dict "port" 8081) .Values.flannel).port }}
  {{- fail "twill.monitoring.podMonitor needs the metrics' port; set flannel.healthz.port" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: twill
  namespace: {{ .Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app: flannel
  podMetricsEndpoints:
    - port: healthz
      # Alerts and the dashboard then name nodes, not addresses.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: replace, replacement: twill, targetLabel: job}
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: twill
  namespace: {{ .Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: twill-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- /* Grafana's sidecar loads the ConfigMaps that have this label. */}}
    {{- merge dict $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  twill.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
