{{- $manifest := (.Values.twill).manifest }}
{{- if $manifest }}
# Keep your own settings out of these two ConfigMaps, so that a later manifest applies
# whole. A ConfigMap named kube-flannel-cfg overrides each file that it has, and
# `kubectl set env` on the DaemonSet overrides a mode.
apiVersion: v1
kind: ConfigMap
metadata:
  name: twill-default-modes
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "twill.labels" . | nindent 4 }}
data:
  {{- include "twill.modeVariables" . | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ if $manifest }}twill-default-files{{ else }}kube-flannel-cfg{{ end }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "twill.labels" . | nindent 4 }}
data:
  cni-conf.json: |
    {{- include "twill.cniConf" . | nindent 4 }}
  net-conf.json: |
    {{- include "twill.netConf" . | nindent 4 }}
