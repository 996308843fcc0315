#!/bin/sh
# Provides the named programs, files and kernel modules, unless the machine has
# them. Go programs go into $TWILL_CACHE/bin, from a package if a package manager
# at hand has one, or else built. The rest is installed from the distribution.
#
# With --quick it leaves out Kubernetes' programs where it would have to build them.
set -eu
cd "$(dirname "$0")"

quick=
[ "$1" != --quick ] || { quick=yes && shift; }
mkdir -p "$TWILL_CACHE/bin"

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

announce() { echo "$1 is not on PATH: building it into $TWILL_CACHE/bin (about $2 CPU-minutes, once)"; }

# build takes the release that this directory's module pins.
build() {
	case $quick$1 in yeskube*) return 0 ;; esac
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

# from_conda takes a program from conda-forge, into a folder of its own.
from_conda() {
	conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
	prefix=$TWILL_CACHE/packages/${2%%=*}
	if [ ! -e "$prefix/bin/$1" ]; then
		echo "$1 is not on PATH: taking conda-forge's $2 into $prefix (under a minute, once)"
		"$conda" create -qy -p "$prefix" --override-channels -c conda-forge "$2" >/dev/null || return 1
	fi
	ln -sf "$prefix/bin/$1" "$TWILL_CACHE/bin/$1"
}

# from_deb unpacks a server without installing it, which would start it.
from_deb() (
	command -v apt-get >/dev/null || return 1
	echo "$1 is not on PATH: unpacking Debian's $2 into $TWILL_CACHE/bin (a few seconds, once)"
	cd "$(mktemp -d)" && trap 'rm -rf "$PWD"' EXIT &&
		as_root apt-get update -qq && apt-get -qq -o APT::Sandbox::User=root download "$2" &&
		dpkg-deb -x ./*.deb . && mv usr/*bin/"$1" "$TWILL_CACHE/bin/"
)

packages=
for need; do
	if command -v "$need" >/dev/null || [ -e "/${need#/}" ]; then continue; fi
	case $need in
	etcd) from_deb etcd etcd-server || from_conda etcd etcd || build etcd 2 go.etcd.io/etcd/server/v3 ;;
	kube-apiserver | kube-controller-manager | kube-scheduler) from_conda "$need" kubernetes-server=1.34 || build "$need" 10 "k8s.io/kubernetes/cmd/$need" ;;
	kubelet | kube-proxy) from_conda "$need" kubernetes-node=1.34 || build "$need" 6 "k8s.io/kubernetes/cmd/$need" ;;
	kubectl) from_conda kubectl kubernetes-client=1.34 || build kubectl 4 k8s.io/kubernetes/cmd/kubectl ;;
	helm) from_conda helm kubernetes-helm=4 || go_install helm 5 helm.sh/helm/v4/cmd/helm@v4.2.0 ;;
	prometheus | promtool) from_deb "$need" prometheus || echo "$need is missing, so the tests of alerts will be skipped, or fail in CI" >&2 ;;
	coredns) from_conda coredns coredns || go_install coredns 5 github.com/coredns/coredns@v1.12.1 ;;
	gotestsum) go_install gotestsum 1 gotest.tools/gotestsum@v1.13.0 ;;
	golangci-lint) from_conda golangci-lint golangci-lint=2.12 || go_install golangci-lint 3 github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2 ;;
	/proc/sys/net/bridge)
		echo "Loading the kernel module br_netfilter, which every Kubernetes node needs"
		as_root modprobe br_netfilter
		;;
	bird | /usr/lib/frr)
		# Their packages start routing daemons, which is for the machine's owner to decide.
		echo "$need is missing, so BGP tests will be skipped, or fail in CI: install Debian's bird2 and frr" >&2
		;;
	nginx) from_deb nginx nginx ;;
	redis-server)
		# It is the same program under another name, and this package starts no daemon.
		packages="$packages redis-tools"
		ln -sf /usr/bin/redis-check-rdb "$TWILL_CACHE/bin/redis-server"
		;;
	dnsmasq) packages="$packages dnsmasq-base" ;;
	ip) packages="$packages iproute2" ;;
	nft) packages="$packages nftables" ;;
	depmod) packages="$packages kmod" ;;
	xz) packages="$packages xz-utils" ;;
	qemu-system-x86_64) packages="$packages qemu-system-x86" ;;
	qemu-system-aarch64) packages="$packages qemu-system-arm" ;;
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
