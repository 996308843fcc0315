{{- if (.Values.twill).manifest }}
{{- $args := append .Values.flannel.args (printf "--healthz-port=%d" (int .Values.flannel.healthz.port)) }}
{{- $data := dict "cni-conf.json" (include "twill.cniConf" .) "net-conf.json" (include "twill.netConf" .) }}
{{- $data = merge $data (include "twill.modeVariables" . | fromYaml) }}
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
        kubernetes.io/metadata.name: {{ .Release.Namespace }}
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
      expression: {{ toJson $args | squote }}
    - name: defaultData
      expression: {{ toJson $data | squote }}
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: twill-keep-settings
  labels:
    k8s-app: flannel
spec:
  policyName: twill-keep-settings
  validationActions: [Deny]
{{- end }}
