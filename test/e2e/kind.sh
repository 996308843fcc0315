#!/bin/sh
# Runs the end-to-end suite on a kind cluster of its own, given the image archive.
set -eu

image=$1
cluster=twill-e2e-$$
kubeconfig=$(mktemp)
trap 'kind delete cluster --name "$cluster" --kubeconfig "$kubeconfig"; rm -f "$kubeconfig"' EXIT
trap 'exit 1' INT TERM

if [ ! -d /proc/sys/net/bridge ]; then
	echo "kind's nodes share this kernel; first run: sudo modprobe br_netfilter" >&2
	exit 1
fi

kind create cluster --name "$cluster" --kubeconfig "$kubeconfig" --config - <<CONFIG
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
networking:
  disableDefaultCNI: true
nodes:
  - role: control-plane
  - role: worker
  - role: worker
CONFIG
kind load image-archive --name "$cluster" "$image"
make e2e CLUSTER="$kubeconfig" REBOOT="${KIND_EXPERIMENTAL_PROVIDER:-docker} restart"
