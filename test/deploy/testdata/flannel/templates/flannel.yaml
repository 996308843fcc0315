apiVersion: v1
kind: ConfigMap
metadata:
  name: kube-flannel-cfg
data:
  net-conf.json: '{"Network": "{{ .Values.podCidr }}", "Backend": {"Type": "{{ .Values.flannel.backend }}"}}'
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
spec:
  selector:
    matchLabels: {{ toJson .Values.selector }}
  template:
    metadata:
      labels: {{ toJson .Values.selector }}
    spec:
      containers:
        - name: kube-flannel
          image: {{ .Values.flannel.image.repository }}:{{ .Values.flannel.image.tag }}
          command: [/opt/bin/flanneld]
          env:
            - {name: EVENT_QUEUE_DEPTH, value: "5000"}
        {{- if .Values.netpol.enabled }}
        - name: kube-network-policies
          image: flannel.invalid/netpol
        {{- end }}
