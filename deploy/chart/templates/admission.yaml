{{- $supported := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- if and $supported (not (.Values.twill).skipAdmissionPolicy) }}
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
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:flannel"
  variables:
    - name: prefix
      expression: {{ include "twill.annotationPrefix" . | quote | squote }}
    - name: prefixes
      {{- if (.Values.twill).manifest }}
      # The manifest cannot know the agents' flags, so it also allows any other prefix
      # that has a lease. "node-" is none: node-public-ip is the operator's.
      expression: >-
        [variables.prefix] + (object.metadata.?annotations.orValue({}).map(key, key) + oldObject.metadata.?annotations.orValue({}).map(key, key))
        .filter(key, key.endsWith("kube-subnet-manager")).map(key, key.substring(0, size(key) - size("kube-subnet-manager")))
        .filter(prefix, !prefix.endsWith("node-"))
      {{- else }}
      expression: "[variables.prefix]"
      {{- end }}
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: twill-own-lease
  labels:
    k8s-app: flannel
spec:
  policyName: twill-own-lease
  validationActions: [Deny]
{{- end }}
