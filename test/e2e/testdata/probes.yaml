# On every node, a web server that answers with its node's name and the address
# of its client, and an echo server. They run in twill's own image, so a cluster
# needs no other.
apiVersion: v1
kind: Namespace
metadata:
  name: twill-e2e
  labels:
    pod-security.kubernetes.io/enforce: privileged # for the host port
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: probe
  namespace: twill-e2e
spec:
  selector:
    matchLabels: {app: probe}
  template:
    metadata:
      labels: {app: probe}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 0
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      containers:
        - name: probe
          image: IMAGE
          imagePullPolicy: IfNotPresent
          env:
            - name: NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          command:
            - sh
            - -ec
            - |
              mkdir /tmp/cgi-bin
              printf '#!/bin/sh\necho\necho %s "$REMOTE_ADDR"\n' "$NODE" > /tmp/cgi-bin/who
              busybox chmod +x /tmp/cgi-bin/who
              nc -ll -p 9000 -e cat &
              exec busybox httpd -f -p 8080 -h /tmp
          ports:
            - {containerPort: 8080, hostPort: 18080}
          securityContext:
            capabilities:
              add: [NET_RAW] # for ping
---
apiVersion: v1
kind: Service
metadata:
  name: probe
  namespace: twill-e2e
spec:
  type: NodePort
  selector: {app: probe}
  ports:
    - {port: 80, targetPort: 8080, nodePort: 30880}
