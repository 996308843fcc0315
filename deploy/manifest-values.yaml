# The values that turn the chart into kube-flannel.yml: `make manifest`.
twill:
  createNamespace: true
  manifest: true
  # A selector cannot change. So the last label has the API server refuse this
  # DaemonSet over one that keeps its flags and modes where apply would reset them.
  selector:
    app: flannel
    k8s-app: flannel
    twill/manifest: to-replace-another-use-twill-install-cluster
