#!/bin/sh
# Builds each named tool that is not on PATH into $TWILL_CACHE/bin, from the
# releases that the Go module in this directory pins.
set -eu
cd "$(dirname "$0")"

for tool; do
	command -v "$tool" >/dev/null && continue
	case $tool in
	etcd) package=go.etcd.io/etcd/server/v3 minutes=1 ;;
	kube-apiserver) package=k8s.io/kubernetes/cmd/$tool minutes=10 ;;
	*) package=k8s.io/kubernetes/cmd/$tool minutes=3 ;;
	esac
	echo "$tool is not on PATH: building it into $TWILL_CACHE/bin (about $minutes CPU-minutes, once)"
	# Kubernetes turns features on by its version, which only the linker can tell it.
	version=$(go list -m -f '{{.Version}}' k8s.io/kubernetes)
	CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X k8s.io/component-base/version.gitVersion=$version" \
		-o "$TWILL_CACHE/bin/$tool" "$package"
done
