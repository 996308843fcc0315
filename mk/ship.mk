.PHONY: manifest
manifest: ## Generate deploy/kube-flannel.yml from the chart
	helm template twill deploy/chart --namespace kube-flannel --kube-version 1.30.0 --values deploy/manifest-values.yaml > deploy/kube-flannel.yml
