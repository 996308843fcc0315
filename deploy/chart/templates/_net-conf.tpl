{{/* twill.netConf gives net-conf.json. */}}
{{- define "twill.netConf" -}}
{{- $flannel := .Values.flannel }}
{{- $conf := dict }}

{{- if not .Values.podCidr }}
  {{- $_ := set $conf "EnableIPv4" false }}
{{- else if ne (toString .Values.podCidr) "auto" }}
  {{- $_ := set $conf "Network" .Values.podCidr }}
{{- else }}
  {{- with (include "twill.distribution" . | fromYaml).podNetwork }}{{ $_ := set $conf "Network" . }}{{ end }}
  {{- $installed := lookup "v1" "ConfigMap" .Release.Namespace "kube-flannel-cfg" }}
  {{- with dig "data" "net-conf.json" "{}" $installed | fromJson }}
    {{- with .Network }}{{ $_ := set $conf "Network" . }}{{ end }}
  {{- end }}
  {{- /* Beside a given IPv6 network, the agent wants the IPv4 one too. */}}
  {{- if and .Values.podCidrv6 (not $conf.Network) }}
    {{- $_ := set $conf "Network" "10.244.0.0/16" }}
  {{- end }}
{{- end }}
{{- with .Values.podCidrv6 }}
  {{- $_ := merge $conf (dict "EnableIPv6" true "IPv6Network" .) }}
{{- end }}
{{- if $flannel.enableNFTables }}{{ $_ := set $conf "EnableNFTables" true }}{{ end }}

{{- /* By backend, the value that sets each of its options. */}}
{{- $options := dict
  "vxlan" (dict "Port" "backendPort" "MTU" "mtu" "VNI" "vni" "GBP" "GBP" "DirectRouting" "directRouting" "MacPrefix" "macPrefix")
  "wireguard" (dict "ListenPort" "backendPort" "ListenPortV6" "backendPortv6" "MTU" "mtu" "PSK" "psk" "Mode" "tunnelMode" "PersistentKeepaliveInterval" "keepaliveInterval")
  "ipsec" (dict "PSK" "psk")
  "ipip" (dict "DirectRouting" "directRouting")
  "udp" (dict "Port" "backendPort") }}
{{- $type := $flannel.backend | default "vxlan" | trim | lower }}
{{- if and (.Values.twill).encrypt (not (has $type (list "wireguard" "ipsec"))) }}
  {{- /* backendPort is then the old backend's, which stays in use during the change. */}}
  {{- $type = "wireguard" }}{{ $_ := unset $options.wireguard "ListenPort" }}
{{- end }}
{{- $backend := dict "Type" $type }}
{{- range $option, $name := get $options $type | default dict }}
  {{- with $value := get $flannel $name }}
    {{- /* Flannel's chart pastes these into JSON, so there "8472" is a number. */}}
    {{- if and (kindIs "string" $value) (not (has $option (list "PSK" "MacPrefix"))) }}
      {{- $value = (printf "value: %s" $value | fromYaml).value }}
    {{- end }}
    {{- $_ := set $backend $option $value }}
  {{- end }}
{{- end }}
{{- if (.Values.twill).bgpPasswordSecret }}{{ $_ := set $backend "PasswordFile" "/etc/twill/bgp/password" }}{{ end }}
{{- $_ := set $conf "Backend" $backend }}

{{- $conf = mergeOverwrite $conf ((.Values.twill).netConf | default dict) }}
{{- if and (.Values.twill).encrypt (not (has (lower $conf.Backend.Type) (list "wireguard" "ipsec"))) }}
  {{- fail "twill.encrypt is true, but twill.netConf names a backend that does not encrypt; remove one of them" }}
{{- end }}
{{- toPrettyJson $conf }}
{{- end }}

{{/* twill.installedNetConf gives the running release's net-conf.json, in lower case. */}}
{{- define "twill.installedNetConf" -}}
{{- lookup "v1" "ConfigMap" .Release.Namespace "kube-flannel-cfg" | dig "data" "net-conf.json" "{}" | lower }}
{{- end }}
