{{- $flannel := .Values.flannel }}
{{- /* The reused values of an older Flannel release may lack these. */}}
{{- $healthz := dig "healthz" (dict "port" 8081) $flannel }}
{{- $tolerations := dig "tolerations" (list (dict "operator" "Exists")) $flannel }}
{{- $manifest := (.Values.twill).manifest }}
{{- $modes := include "twill.modes" . | fromYaml }}
{{- $selector := (.Values.twill).selector | default (dict "app" "flannel") }}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace "kube-flannel-ds" }}
  {{- $selector = .spec.selector.matchLabels }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "twill.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge dict $selector (include "twill.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: kube-flannel
        # The agent reads its configuration once, so a change must restart it.
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | trunc 16 | quote }}
    spec:
      serviceAccountName: flannel
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        {{- merge dict ($flannel.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 8 }}
      {{- with $tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with (.Values.global).imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: install-cni-plugin
          {{- include "twill.image" . | nindent 10 }}
          command: [twill]
          args:
            - install
            {{- if $flannel.skipCNIConfigInstallation }}
            - --skip-conflist
            {{- else }}
            - --conflist=/etc/kube-flannel/cni-conf.json
            {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # Some installers give the CNI folders to a user other than root.
              add: [DAC_OVERRIDE]
          volumeMounts:
            - {name: cni-plugin, mountPath: /opt/cni/bin}
            - {name: cni, mountPath: /etc/cni/net.d}
            - {name: flannel-cfg, mountPath: /etc/kube-flannel/, readOnly: true}
      containers:
        - name: kube-flannel
          {{- include "twill.image" . | nindent 10 }}
          command: [/opt/bin/flanneld]
          args:
            {{- range $flannel.args }}
            - {{ quote . }}
            {{- end }}
            {{- with $healthz.port }}
            - "--healthz-port={{ int . }}"
            {{- end }}
          # What Flannel has no flag for is set here, which leaves the arguments
          # valid for both. `kubectl set env` changes a mode.
          {{- if $manifest }}
          envFrom:
            - configMapRef: {name: twill-default-modes}
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # The lease on disk is trusted only by the pod that saved it.
            - name: POD_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
            {{- if not $manifest }}
            {{- range $name, $mode := include "twill.modeVariables" . | fromYaml }}
            - {name: {{ $name }}, value: {{ quote $mode }}}
            {{- end }}
            {{- end }}
            {{- if (.Values.twill).allowBackendChange }}
            - {name: FLANNELD_ALLOW_BACKEND_CHANGE, value: "true"}
            {{- end }}
            # A runtime makes /proc/sys read-only, and its AppArmor profile
            # forbids writes there and under /sys, so both are mounted elsewhere.
            - {name: FLANNELD_SYSCTL_DIR, value: /host/sysctl}
            - {name: FLANNELD_BPF_DIR, value: /host/bpf}
          {{- if $healthz.port }}
          ports:
            - {name: healthz, containerPort: {{ int $healthz.port }}, protocol: TCP}
          livenessProbe:
            httpGet: {path: /healthz, port: healthz}
            {{- with $healthz.livenessProbe }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          readinessProbe:
            httpGet: {path: /readyz, port: healthz}
            {{- with $healthz.readinessProbe }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          {{- with $flannel.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - NET_ADMIN
                - NET_RAW
                # For IKE, on UDP port 500.
                - NET_BIND_SERVICE
                {{- if or (eq $modes.fastPath "auto") (eq $modes.networkPolicy "enforce") }}
                - BPF
                - PERFMON
                {{- end }}
                # Only a process inside a pod's namespace can change its MTU.
                - SYS_ADMIN
          volumeMounts:
            - {name: flannel-cfg, mountPath: /etc/kube-flannel/, readOnly: true}
            - {name: run, mountPath: /run/flannel}
            - {name: state, mountPath: /var/lib/twill}
            - {name: cni-state, mountPath: /var/lib/cni, readOnly: true}
            - {name: cni, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: sysctl, mountPath: /host/sysctl/net}
            - {name: bpf, mountPath: /host/bpf}
            - {name: dev-net, mountPath: /dev/net, readOnly: true}
            {{- if (.Values.twill).bgpPasswordSecret }}
            - {name: bgp-password, mountPath: /etc/twill/bgp, readOnly: true}
            {{- end }}
      volumes:
        - name: flannel-cfg
          {{- if $manifest }}
          projected:
            sources:
              - configMap: {name: twill-default-files}
              - configMap: {name: kube-flannel-cfg, optional: true}
          {{- else }}
          configMap: {name: kube-flannel-cfg}
          {{- end }}
        - name: run
          hostPath: {path: /run/flannel, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/twill, type: DirectoryOrCreate}
        - name: cni-state
          hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}
        - name: cni-plugin
          hostPath: {path: {{ include "twill.folder" (list . "cniBinDir" "/opt/cni/bin") }}, type: DirectoryOrCreate}
        - name: cni
          hostPath: {path: {{ include "twill.folder" (list . "cniConfDir" "/etc/cni/net.d") }}, type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: sysctl
          hostPath: {path: /proc/sys/net, type: Directory}
        - name: bpf
          hostPath: {path: /sys/fs/bpf, type: Directory}
        # The folder, so that the agent also starts on a node that has no tun device.
        - name: dev-net
          hostPath: {path: /dev/net, type: DirectoryOrCreate}
        {{- with (.Values.twill).bgpPasswordSecret }}
        - name: bgp-password
          secret: {secretName: {{ quote . }}}
        {{- end }}
