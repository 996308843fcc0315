# The values that turn the chart into kube-flannel.yml: `make manifest`.
twill:
  createNamespace: true
  # As in Flannel's release manifest, so that ours applies over it.
  selector:
    app: flannel
    k8s-app: flannel
