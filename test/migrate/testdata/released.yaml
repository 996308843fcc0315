# The manifest of the first release.
---
apiVersion: v1
kind: Namespace
metadata:
  name: kube-flannel
  labels:
    k8s-app: flannel
    pod-security.kubernetes.io/enforce: privileged

---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flannel
  namespace: kube-flannel
  labels:
    k8s-app: flannel
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kube-flannel-cfg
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
          "capabilities": {"portMappings": true},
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flannel
  labels:
    k8s-app: flannel
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flannel
  labels:
    k8s-app: flannel
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: flannel
subjects:
  - kind: ServiceAccount
    name: flannel
    namespace: kube-flannel
---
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
    resourceNames: [kubeadm-config]
    verbs: [get]
---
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
  template:
    metadata:
      labels:
        app: flannel
        k8s-app: flannel
        tier: node
      annotations:
        kubectl.kubernetes.io/default-container: kube-flannel
        checksum/config: "ef5fb2df5e7cde8b"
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
          image: "localhost/twill:released"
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
              add: [DAC_OVERRIDE]
          volumeMounts:
            - {name: cni-plugin, mountPath: /opt/cni/bin}
            - {name: cni, mountPath: /etc/cni/net.d}
            - {name: flannel-cfg, mountPath: /etc/kube-flannel/, readOnly: true}
      containers:
        - name: kube-flannel
          image: "localhost/twill:released"
          imagePullPolicy: IfNotPresent
          command: [/opt/bin/flanneld]
          args:
            - "--ip-masq"
            - "--kube-subnet-mgr"
            - "--healthz-port=8081"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
            - {name: FLANNELD_NETWORK_POLICY, value: "enforce"}
            - {name: FLANNELD_TUNNEL_FILTER, value: "enforce"}
            - {name: FLANNELD_FAST_PATH, value: "auto"}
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
                - BPF
                - PERFMON
          volumeMounts:
            - {name: flannel-cfg, mountPath: /etc/kube-flannel/, readOnly: true}
            - {name: run, mountPath: /run/flannel}
            - {name: state, mountPath: /var/lib/twill}
            - {name: cni-state, mountPath: /var/lib/cni, readOnly: true}
            - {name: cni, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: sysctl, mountPath: /host/sysctl/net}
            - {name: bpf, mountPath: /host/bpf}
      volumes:
        - name: flannel-cfg
          configMap: {name: kube-flannel-cfg}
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

---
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
    - name: lease
      expression: >-
        ["kube-subnet-manager", "backend-type", "backend-data", "backend-v6-data", "public-ip", "public-ipv6"]
        .map(name, variables.prefix + name)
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
          key in variables.lease || s[0].metadata.?annotations[?key] == s[1].metadata.?annotations[?key]))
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: twill-own-lease
  labels:
    k8s-app: flannel
spec:
  policyName: twill-own-lease
  validationActions: [Deny]
