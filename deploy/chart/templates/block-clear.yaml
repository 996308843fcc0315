{{- /*
Flannel deletes its WireGuard devices when it stops. So before an upgrade from it,
a pod on each of its nodes adds the route that keeps pods' traffic from leaving in
clear. Helm waits for each, and stops the upgrade if one fails.
*/}}
{{- $installed := include "twill.installedNetConf" . | fromJson }}
{{- if eq (dig "backend" "type" "" $installed) "wireguard" }}
{{- $networks := list }}
{{- if dig "enableipv4" true $installed }}{{ $networks = append $networks $installed.network }}{{ end }}
{{- if $installed.enableipv6 }}{{ $networks = append $networks $installed.ipv6network }}{{ end }}
{{- range (lookup "v1" "Pod" .Release.Namespace "").items }}
{{- $isAgent := contains "kube-flannel-ds" (dig "metadata" "generateName" "" .) }}
{{- if and $isAgent .spec.nodeName (not (contains "/var/lib/twill" (toJson .spec.containers))) }}
---
apiVersion: v1
kind: Pod
metadata:
  name: twill-block-clear-{{ sha256sum .spec.nodeName | trunc 12 }}
  namespace: {{ $.Release.Namespace }}
  labels: {app: twill-job}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  nodeName: {{ quote .spec.nodeName }}
  hostNetwork: true
  restartPolicy: Never
  automountServiceAccountToken: false
  serviceAccountName: {{ .spec.serviceAccountName | default "flannel" | quote }}
  priorityClassName: system-node-critical
  tolerations: [{operator: Exists}]
  {{- with ($.Values.global).imagePullSecrets }}
  imagePullSecrets:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: block-clear
      {{- include "twill.image" $ | nindent 6 }}
      command: [twill]
      args: {{ prepend (compact $networks) "block-clear-traffic" | toJson }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: [NET_ADMIN]}
{{- end }}
{{- end }}
{{- end }}
