# Part of node.sh: runs the Flannel in $K3S_FLANNEL as k3s does, outside any pod and
# from k3s's folders. A connection to $K3S_PORT is a restart with --flannel-backend=none.
k3s=/var/lib/rancher/k3s
mkdir -p $k3s/data/cni $k3s/agent/etc/cni/net.d $k3s/agent/etc/flannel
for plugin in flannel bridge host-local portmap; do
	cp "$K3S_FLANNEL/$plugin" $k3s/data/cni
done
cp /usr/lib/cni/loopback /usr/lib/cni/bandwidth $k3s/data/cni
cat >$k3s/agent/etc/cni/net.d/10-flannel.conflist <<CONFIG
{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
  {"type": "flannel", "delegate": {"hairpinMode": true, "forceAddress": true, "isDefaultGateway": true}},
  {"type": "portmap", "capabilities": {"portMappings": true}},
  {"type": "bandwidth", "capabilities": {"bandwidth": true}}]}
CONFIG
echo "{\"Network\": \"$POD_NETWORK\", \"Backend\": {\"Type\": \"host-gw\"}}" >$k3s/agent/etc/flannel/net-conf.json
configure_runtime $k3s/data/cni $k3s/agent/etc/cni/net.d
echo 1 >/proc/sys/net/ipv4/ip_forward

PATH=$PATH:$K3S_FLANNEL
export NODE_NAME="$NODE"
supervise flanneld --kube-subnet-mgr --ip-masq --kubeconfig-file "$KUBECONFIG" --net-config-path $k3s/agent/etc/flannel/net-conf.json
{
	busybox nc -l -p "$K3S_PORT" -e true
	configure_runtime /opt/cni/bin /etc/cni/net.d
	touch /run/flanneld.off
	for program in flanneld kubelet containerd; do
		kill "$(cat /run/$program.pid)"
	done
} &
