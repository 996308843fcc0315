#!/bin/sh
# Turns a virtual machine into a Kubernetes node, and returns, for the machine to
# power off, when something connects to $POWER_PORT. The arguments are image
# archives to load. machines_test.go sets the variables.
set -eu

hostname "$NODE"
ip link set lo up
ip link set eth0 up
ip address add "$ADDRESS/24" dev eth0
ip route add default via "$GATEWAY"

# What an init system and a node's installer do. Forwarding is left to twill.
modprobe --all ext4 crc32c_generic br_netfilter nf_conntrack tun
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t securityfs securityfs /sys/kernel/security
mkdir -p /disk /dev/shm
mount -t tmpfs tmpfs /dev/shm

# These outlive a reboot, and show nothing of the machine that runs the test.
mount -t ext4 /dev/vda /disk
for dir in /var/lib /var/log /opt/cni /etc/cni; do
	mkdir -p "/disk$dir" "$dir"
	mount --bind "/disk$dir" "$dir"
done
# No mount is made shared, as on Alpine.

# configure_runtime takes the folders of the plugins and of the conflist.
configure_runtime() {
	cat >/run/containerd.toml <<CONFIG
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$PAUSE_IMAGE"
  cni.bin_dir = "$1"
  cni.conf_dir = "$2"
[timeouts]
  "io.containerd.timeout.task.state" = "1m"
  "io.containerd.timeout.shim.cleanup" = "1m"
  "io.containerd.timeout.shim.shutdown" = "1m"
CONFIG
}
configure_runtime /opt/cni/bin /etc/cni/net.d
cat >/run/kubelet.yaml <<CONFIG
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
localStorageCapacityIsolation: false
resolvConf: ""
runtimeRequestTimeout: 5m
# Less work in the background.
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard: {}
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
CONFIG

# An emulated machine has memory to spare, and no CPU.
export GOGC=200
supervise() {
	until [ -e "/run/$1.off" ]; do
		"$@" >>"$LOGS/$1.log" 2>&1 &
		echo $! >"/run/$1.pid"
		wait $! || sleep 1
	done &
}
if [ -n "$K3S_FLANNEL" ]; then
	. "$(dirname "$0")/k3s.sh"
fi
supervise containerd --config /run/containerd.toml --log-level warn
until ctr version >/dev/null; do sleep 1; done
for archive; do
	ctr --namespace k8s.io images import "$archive"
done
supervise kubelet --config /run/kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip "$ADDRESS" --housekeeping-interval 1m
supervise kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr "$POD_NETWORK"

busybox nc -l -p "$POWER_PORT" -e true
# Nothing is stopped, as in a crash, but the runtime's own files are left whole.
fsfreeze --freeze /disk
