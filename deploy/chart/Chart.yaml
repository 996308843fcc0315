apiVersion: v2
name: twill
description: A pod network for Kubernetes that replaces Flannel in place.
version: 0.1.0
appVersion: v0.1.0
keywords: [cni, flannel, network]
annotations:
  # The default image, less its tag. It is not in values.yaml because
  # `helm upgrade --reuse-values` never reads that file.
  repository: localhost/twill
