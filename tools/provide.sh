#!/bin/sh
# Provides the named programs, files and kernel modules, unless the machine has
# them. Go programs are built into $TWILL_CACHE/bin, and the rest comes from the
# distribution.
set -eu
cd "$(dirname "$0")"

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

announce() { echo "$1 is not on PATH: building it into $TWILL_CACHE/bin (about $2 CPU-minutes, once)"; }

# build takes the release that this directory's module pins.
build() {
	announce "$1" "$2"
	# Kubernetes turns features on by its version, which only the linker can tell it.
	version=$(go list -m -f '{{.Version}}' k8s.io/kubernetes)
	CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X k8s.io/component-base/version.gitVersion=$version" \
		-o "$TWILL_CACHE/bin/$1" "$3"
}

# go_install is for programs whose dependencies would clash with Kubernetes'.
go_install() {
	announce "$1" "$2"
	CGO_ENABLED=0 GOBIN=$TWILL_CACHE/bin go install -trimpath "$3"
}

packages=
for need; do
	if command -v "$need" >/dev/null || [ -e "/${need#/}" ]; then continue; fi
	case $need in
	etcd) build etcd 2 go.etcd.io/etcd/server/v3 ;;
	kube-apiserver | kube-controller-manager | kubelet) build "$need" 10 "k8s.io/kubernetes/cmd/$need" ;;
	kube*) build "$need" 4 "k8s.io/kubernetes/cmd/$need" ;;
	helm) go_install helm 5 helm.sh/helm/v4/cmd/helm@v4.2.0 ;;
	gotestsum) go_install gotestsum 1 gotest.tools/gotestsum@v1.13.0 ;;
	golangci-lint) go_install golangci-lint 3 github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2 ;;
	/proc/sys/net/bridge)
		echo "Loading the kernel module br_netfilter, which every Kubernetes node needs"
		as_root modprobe br_netfilter
		;;
	bird | /usr/lib/frr)
		# Their packages start routing daemons, which is for the machine's owner to decide.
		echo "$need is missing, so BGP tests will be skipped, or fail in CI: install Debian's bird2 and frr" >&2
		;;
	ip) packages="$packages iproute2" ;;
	nft) packages="$packages nftables" ;;
	depmod) packages="$packages kmod" ;;
	xz) packages="$packages xz-utils" ;;
	qemu-system-x86_64) packages="$packages qemu-system-x86" ;;
	/usr/lib/cni) packages="$packages containernetworking-plugins" ;;
	*) packages="$packages $need" ;;
	esac
done

[ -n "$packages" ] || exit 0
if ! command -v apt-get >/dev/null; then
	echo "Some tests, or the demo, will fail until you install what Debian calls:$packages" >&2
	exit 0
fi
echo "Installing$packages with apt-get (about a minute, once)"
as_root apt-get update -qq
# shellcheck disable=SC2086 # It is a list.
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends $packages
