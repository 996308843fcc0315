{{/*
An upgrade with --reuse-values renders these templates with the values of
Flannel's chart alone. So no template may assume that .Values.twill exists.
*/}}

{{- define "twill.labels" -}}
app: flannel
k8s-app: flannel
tier: node
{{- end }}

{{- define "twill.image" -}}
{{- $release := printf "%s:%s" .Chart.Annotations.repository .Chart.AppVersion -}}
{{- /* The old backend runs on during a change. */ -}}
{{- $configured := (include "twill.netConf" . | fromJson).Backend.Type | lower -}}
{{- $backends := list $configured (include "twill.installedNetConf" . | fromJson | dig "backend" "type" "") -}}
{{- if or (has "ipsec" $backends) (has "extension" $backends) -}}
  {{- $release = printf "%s-ipsec" $release -}}
{{- end -}}
image: {{ (.Values.twill).image | default $release | quote }}
imagePullPolicy: {{ (.Values.twill).imagePullPolicy | default "IfNotPresent" }}
{{- end }}

{{/*
twill.choice takes (list KEY VALUE ALLOWED) and gives VALUE, which may be unset.
YAML reads a bare `off` as false.
*/}}
{{- define "twill.choice" -}}
{{- $key := index . 0 }}{{ $value := index . 1 }}{{ $allowed := index . 2 }}
{{- if eq (toString $value) "false" }}{{ $value = "off" }}{{ end }}
{{- if and $value (not (has $value $allowed)) }}
  {{- fail (printf "twill.%s is %q; set it to one of: %s" $key (toString $value) (join ", " $allowed)) }}
{{- end }}
{{- $value | default "" }}
{{- end }}

{{/*
twill.modes gives, as YAML, the mode of each feature. One that the values leave
open keeps what is installed, and Flannel is taken to have dropped nothing.
*/}}
{{- define "twill.modes" -}}
{{- $policy := "enforce" }}{{ $filter := "enforce" }}
{{- $podToNode := ternary "allow" "filter" (eq (toString (.Values.netpol).enabled) "true") }}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace "kube-flannel-ds" }}
  {{- $policy = "audit" }}{{ $filter = "audit" }}{{ $podToNode = "filter" }}
  {{- range .spec.template.spec.containers }}
    {{- if eq .name "kube-network-policies" }}{{ $policy = "enforce" }}{{ $podToNode = "allow" }}{{ end }}
    {{- range .env }}
      {{- if eq .name "FLANNELD_NETWORK_POLICY" }}{{ $policy = .value }}{{ end }}
      {{- if and (eq .name "FLANNELD_ALLOW_POD_TO_NODE") (eq (toString .value) "true") }}{{ $podToNode = "allow" }}{{ end }}
      {{- if eq .name "FLANNELD_TUNNEL_FILTER" }}{{ $filter = .value }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if (.Values.netpol).enabled }}{{ $policy = "enforce" }}{{ end }}
{{- $twill := .Values.twill | default dict }}
{{- $modes := list "enforce" "audit" "off" -}}
networkPolicy: {{ include "twill.choice" (list "networkPolicy" $twill.networkPolicy $modes) | default $policy | quote }}
tunnelFilter: {{ include "twill.choice" (list "tunnelFilter" $twill.tunnelFilter $modes) | default $filter | quote }}
podToNode: {{ include "twill.choice" (list "podToNode" $twill.podToNode (list "allow" "filter")) | default $podToNode | quote }}
fastPath: {{ include "twill.choice" (list "fastPath" $twill.fastPath (list "auto" "off")) | default "auto" | quote }}
{{- end }}

{{/*
twill.annotationPrefix gives what the agent, under flannel.args, puts before the
names of its annotations.
*/}}
{{- define "twill.annotationPrefix" -}}
{{- $prefix := "flannel.alpha.coreos.com" }}
{{- range regexFindAll "-kube-annotation-prefix[= ][^ ]+" (join " " .Values.flannel.args) -1 }}
  {{- $prefix = regexReplaceAll "^-kube-annotation-prefix[= ]" . "" }}
{{- end }}
{{- if not (contains "/" $prefix) }}{{ $prefix }}/
{{- else if regexMatch "[/-]$" $prefix }}{{ $prefix }}
{{- else }}{{ $prefix }}-
{{- end }}
{{- end }}

{{/* twill.modeVariables gives, as YAML, the variable of each mode. */}}
{{- define "twill.modeVariables" -}}
{{- $modes := include "twill.modes" . | fromYaml -}}
FLANNELD_NETWORK_POLICY: {{ quote $modes.networkPolicy }}
FLANNELD_TUNNEL_FILTER: {{ quote $modes.tunnelFilter }}
FLANNELD_FAST_PATH: {{ quote $modes.fastPath }}
{{- if eq $modes.podToNode "allow" }}
FLANNELD_ALLOW_POD_TO_NODE: "true"
{{- end }}
{{- end }}

{{/* twill.distribution gives, as YAML, the chosen profile of distributions.yaml. */}}
{{- define "twill.distribution" -}}
{{- $profiles := .Files.Get "distributions.yaml" | fromYaml }}
{{- $name := include "twill.choice" (list "distribution" (.Values.twill).distribution (keys $profiles | sortAlpha)) }}
{{- get $profiles ($name | default "generic") | toYaml }}
{{- end }}

{{/* twill.folder takes (list . KEY USUAL). The profile's folder replaces only the usual one. */}}
{{- define "twill.folder" -}}
{{- $root := index . 0 }}{{ $key := index . 1 }}{{ $usual := index . 2 }}
{{- $given := get $root.Values.flannel $key | default $usual }}
{{- if eq $given $usual }}{{ $given = get (include "twill.distribution" $root | fromYaml) $key | default $usual }}{{ end }}
{{- quote $given }}
{{- end }}

{{/* twill.cniConf gives the conflist. The profile's replaces only the usual one. */}}
{{- define "twill.cniConf" -}}
{{- $given := required "flannel.cniConf is not set; upgrade with --reset-then-reuse-values, not --reuse-values" .Values.flannel.cniConf }}
{{- $usual := `{"name":"cbr0","cniVersion":"1.0.0","plugins":[{"type":"flannel","capabilities":{"portMappings":true,"bandwidth":true},"delegate":{"hairpinMode":true,"isDefaultGateway":true}}]}` }}
{{- if eq (nospace $given) $usual }}{{ $given = (include "twill.distribution" . | fromYaml).cniConf | default $given }}{{ end }}
{{- trim $given }}
{{- end }}
