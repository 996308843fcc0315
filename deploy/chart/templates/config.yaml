apiVersion: v1
kind: ConfigMap
metadata:
  name: kube-flannel-cfg
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "twill.labels" . | nindent 4 }}
data:
  cni-conf.json: |
    {{- required "flannel.cniConf is not set; upgrade with --reset-then-reuse-values, not --reuse-values" .Values.flannel.cniConf | trim | nindent 4 }}
  net-conf.json: |
    {{- include "twill.netConf" . | nindent 4 }}
