---
# Source: twill/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: kube-flannel
  labels:
    k8s-app: flannel
    # Host networking and host paths are outside the baseline standard.
    pod-security.kubernetes.io/enforce: privileged

---
# Source: twill/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flannel
  namespace: kube-flannel
  labels:
    k8s-app: flannel
---
# Source: twill/templates/config.yaml
# Keep your own settings out of these two ConfigMaps, so that a later manifest applies
# whole. A ConfigMap named kube-flannel-cfg overrides each file that it has, and
# `kubectl set env` on the DaemonSet overrides a mode.
apiVersion: v1
kind: ConfigMap
metadata:
  name: twill-default-modes
  namespace: kube-flannel
  labels:
    app: flannel
    k8s-app: flannel
    tier: node
data:
  FLANNELD_NETWORK_POLICY: "enforce"
  FLANNELD_TUNNEL_FILTER: "enforce"
  FLANNELD_FAST_PATH: "auto"
---
# Source: twill/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: twill-default-files
  namespace: kube-flannel
  labels:
    app: flannel
    k8s-app: flannel
    tier: node
data:
  cni-conf.json: |
    {
      "name": "cbr0",
      "cniVersion": "1.0.0",
      "plugins": [
        {
          "type": "flannel",
          "capabilities": {"portMappings": true, "bandwidth": true},
          "delegate": {"hairpinMode": true, "isDefaultGateway": true}
        }
      ]
    }
  net-conf.json: |
    {
      "Backend": {
        "Type": "vxlan"
      }
    }

---
# Source: twill/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: twill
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
---
# Source: twill/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: twill
  labels:
    k8s-app: flannel
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: twill
subjects:
  - kind: ServiceAccount
    name: flannel
    namespace: kube-flannel
---
# Source: twill/templates/rbac.yaml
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
# Source: twill/templates/rbac.yaml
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
    namespace: kube-flannel

---
# Source: twill/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-flannel-ds
  namespace: kube-flannel
  labels:
    app: flannel
    k8s-app: flannel
    tier: node
spec:
  selector:
    matchLabels:
      app: flannel
      k8s-app: flannel
      twill/manifest: to-replace-another-use-twill-install-cluster
  template:
    metadata:
      labels:
        app: flannel
        k8s-app: flannel
        tier: node
        twill/manifest: to-replace-another-use-twill-install-cluster
      annotations:
        kubectl.kubernetes.io/default-container: kube-flannel
        # The agent reads its configuration once, so a change must restart it.
        checksum/config: "f0eb31c2c610431b"
    spec:
      serviceAccountName: flannel
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - effect: NoSchedule
          operator: Exists
        - effect: NoExecute
          operator: Exists
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: install-cni-plugin
          image: "localhost/twill:v0.1.0"
          imagePullPolicy: IfNotPresent
          command: [twill]
          args:
            - install
            - --conflist=/etc/kube-flannel/cni-conf.json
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
          image: "localhost/twill:v0.1.0"
          imagePullPolicy: IfNotPresent
          command: [/opt/bin/flanneld]
          args:
            - "--ip-masq"
            - "--kube-subnet-mgr"
            - "--healthz-port=8081"
          # What Flannel has no flag for is set here, which leaves the arguments
          # valid for both. `kubectl set env` changes a mode.
          envFrom:
            - configMapRef: {name: twill-default-modes}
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
            # A runtime makes /proc/sys read-only, and its AppArmor profile
            # forbids writes there and under /sys, so both are mounted elsewhere.
            - {name: FLANNELD_SYSCTL_DIR, value: /host/sysctl}
            - {name: FLANNELD_BPF_DIR, value: /host/bpf}
          ports:
            - {name: healthz, containerPort: 8081, protocol: TCP}
          livenessProbe:
            httpGet: {path: /healthz, port: healthz}
            initialDelaySeconds: 10
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: healthz}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 50Mi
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
                - BPF
                - PERFMON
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
      volumes:
        - name: flannel-cfg
          projected:
            sources:
              - configMap: {name: twill-default-files}
              - configMap: {name: kube-flannel-cfg, optional: true}
        - name: run
          hostPath: {path: /run/flannel, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/twill, type: DirectoryOrCreate}
        - name: cni-state
          hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}
        - name: cni-plugin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        - name: cni
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: sysctl
          hostPath: {path: /proc/sys/net, type: Directory}
        - name: bpf
          hostPath: {path: /sys/fs/bpf, type: Directory}
        # The folder, so that the agent also starts on a node that has no tun device.
        - name: dev-net
          hostPath: {path: /dev/net, type: DirectoryOrCreate}

---
# Source: twill/templates/admission.yaml
# RBAC lets every agent patch the status of every Node, so one node's token could
# redirect any pod subnet or relabel any Node. This confines it to its own lease.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: twill-own-lease
  labels:
    k8s-app: flannel
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:kube-flannel:flannel"
  variables:
    - name: prefix
      expression: '"flannel.alpha.coreos.com/"'
    - name: prefixes
      # The manifest cannot know the agents' flags, so it also allows any other prefix
      # that has a lease. "node-" is none: node-public-ip is the operator's.
      expression: >-
        [variables.prefix] + (object.metadata.?annotations.orValue({}).map(key, key) + oldObject.metadata.?annotations.orValue({}).map(key, key))
        .filter(key, key.endsWith("kube-subnet-manager")).map(key, key.substring(0, size(key) - size("kube-subnet-manager")))
        .filter(prefix, !prefix.endsWith("node-"))
    - name: lease
      expression: >-
        ["kube-subnet-manager", "backend-type", "backend-data", "backend-v6-data", "backend-offers", "public-ip", "public-ipv6"]
    # Each comparison runs both ways, to catch what is added and what is removed.
    - name: sides
      expression: "[[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]]"
  validations:
    - reason: Forbidden
      message: twill's agent may change only the Node that its token is bound to
      expression: >-
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
    - reason: Forbidden
      messageExpression: '"twill''s agent may change only the annotations of its lease, under " + variables.prefix'
      expression: >-
        variables.sides.all(s, s[0].metadata.?annotations.orValue({}).all(key,
          s[0].metadata.?annotations[?key] == s[1].metadata.?annotations[?key] ||
          variables.prefixes.exists(prefix, variables.lease.exists(name, key == prefix + name))))
    - reason: Forbidden
      message: twill's agent may change only the NetworkUnavailable condition
      expression: >-
        object.status.?conditions.orValue([]).filter(c, c.type != "NetworkUnavailable") ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type != "NetworkUnavailable")
    - reason: Forbidden
      message: twill's agent may change only its annotations and its condition
      expression: >-
        object.spec == oldObject.spec && variables.sides.all(s,
          s[0].metadata.all(key, key in ["annotations", "managedFields"] || s[0].metadata[?key] == s[1].metadata[?key]) &&
          s[0].status.all(key, key == "conditions" || s[0].status[?key] == s[1].status[?key]))
---
# Source: twill/templates/keep-settings.yaml
# `kubectl apply` puts back whatever a manifest states. This refuses the part of
# one that would undo a setting of yours; `kubectl edit` can still do so.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: twill-keep-settings
  labels:
    k8s-app: flannel
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: kube-flannel
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [UPDATE], resources: [daemonsets], resourceNames: [kube-flannel-ds]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [configmaps], resourceNames: [twill-default-files, twill-default-modes]}
  matchConditions:
    - name: apply
      expression: request.?options.?fieldManager.orValue("") in ["kubectl", "kubectl-client-side-apply"]
    - name: manifest
      expression: request.kind.kind == "ConfigMap" || "twill/manifest" in oldObject.spec.selector.?matchLabels.orValue({})
  variables:
    - name: defaultArgs
      expression: '["--ip-masq","--kube-subnet-mgr","--healthz-port=8081"]'
    - name: defaultData
      expression: '{"FLANNELD_FAST_PATH":"auto","FLANNELD_NETWORK_POLICY":"enforce","FLANNELD_TUNNEL_FILTER":"enforce","cni-conf.json":"{\n  \"name\": \"cbr0\",\n  \"cniVersion\": \"1.0.0\",\n  \"plugins\": [\n    {\n      \"type\": \"flannel\",\n      \"capabilities\": {\"portMappings\": true, \"bandwidth\": true},\n      \"delegate\": {\"hairpinMode\": true, \"isDefaultGateway\": true}\n    }\n  ]\n}","net-conf.json":"{\n  \"Backend\": {\n    \"Type\": \"vxlan\"\n  }\n}"}'
    - name: was
      expression: oldObject.spec.template.spec.containers.filter(c, c.name == "kube-flannel")[0]
    - name: now
      expression: object.spec.template.spec.containers.filter(c, c.name == "kube-flannel")[0]
    - name: undone
      expression: >-
        request.kind.kind == "ConfigMap" ?
          oldObject.?data.orValue({}).filter(key, !object.?data[?key].hasValue() ||
            object.data[key] != oldObject.data[key] && object.data[key].trim() == variables.defaultData[?key].orValue("")).map(key, string(key)) :
          variables.was.?env.orValue([]).map(v, string(v.name)).filter(name, !variables.now.?env.orValue([]).exists(v, v.name == name)) +
          (variables.now.?args.orValue([]) == variables.defaultArgs && variables.was.?args.orValue([]) != variables.defaultArgs ? ["args"] : [])
  validations:
    - reason: Forbidden
      expression: size(variables.undone) == 0
      messageExpression: >-
        "this would undo your setting of " + variables.undone[0] +
        "; upgrade with `twill install --cluster`, which keeps it, or change it with `kubectl edit`"
---
# Source: twill/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: twill-own-lease
  labels:
    k8s-app: flannel
spec:
  policyName: twill-own-lease
  validationActions: [Deny]

---
# Source: twill/templates/keep-settings.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: twill-keep-settings
  labels:
    k8s-app: flannel
spec:
  policyName: twill-keep-settings
  validationActions: [Deny]
