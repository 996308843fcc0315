package operate_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
)

// inventory lists all that twill could have left on a node. The CNI results
// are the runtime's, and the kernel adds link-local routes in its own time.
func inventory(n *lab.Node) string {
	return n.Sh(`ip -br link | cut -d' ' -f1; ip route; ip -6 route | sed /^fe80::/d; ip rule; tc qdisc show; nft -s list ruleset; iptables-legacy -S
find /run/flannel /var/lib /etc/cni /opt/cni /sys/fs/bpf -type f -o -type s 2>/dev/null | grep -v /cni/results/ | sort`)
}

// stranger sets up a node on which other programs are at home, and twill is not yet.
func stranger(c *lab.Cluster) (n *lab.Node, before string) {
	n = c.AddNode(lab.NodeOptions{Stopped: true})
	n.Sh(`rm /opt/cni/bin/* /etc/cni/net.d/*; echo other > /opt/cni/bin/ptp; echo '{"type": "ptp"}' > /etc/cni/net.d/99-other.conf
mkdir -p /var/lib/cni/networks/other /var/lib/twill; touch /var/lib/cni/networks/other/10.9.0.2 /var/lib/twill/notes
ip link add other0 type vxlan id 7 dstport 4789; ip route add blackhole 10.244.200.0/24; nft add table inet other
for t in iptables-nft ip6tables-nft iptables-legacy; do $t -P FORWARD DROP; $t -A FORWARD -i other0 -j ACCEPT; done`)
	before = inventory(n)
	n.Run(lab.Binary("twill"), "install", "--plugin", lab.Binary("twill-cni"))
	n.Agent.Start()
	return n, before
}

func TestUninstallRemovesAllOfTwillsAndNothingElse(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	n, before := stranger(c)
	pod := n.AddPod(lab.PodOptions{Ports: []corev1.ContainerPort{{ContainerPort: 80, HostPort: 8080}}})
	remote := c.AddNode().AddPod()
	c.API.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "all", "namespace": "default"},
		"spec": {"podSelector": {}, "ingress": [{}]}}`)
	prints(t, n, "status", "active, 1 policies")
	lab.Mesh(t, pod, remote)
	if err := pod.Transfer(remote.Echo(lab.IPv4), 4<<20); err != nil { // Enough for the fast path.
		t.Fatal(err)
	}
	uninstall := "uninstall --kube-subnet-mgr --kubeconfig-file=" + n.Kubeconfig
	refuses := func(command, why string) {
		t.Helper()
		if output, err := n.Twill(strings.Fields(command)...); err == nil || !strings.Contains(output, why) {
			t.Fatalf("want a refusal with %q; got %v: %s", why, err, output)
		}
	}
	refuses(uninstall+" --force", "agent is already running")
	n.Agent.Stop()
	installed, annotations := inventory(n), n.Object().Annotations
	refuses(uninstall, "pods are attached to cni0 (1)")
	refuses("uninstall --force --kube-subnet-mgr", "cannot give up the lease")
	refuses("uninstall --force", "set --kubeconfig-file") // The saved lease says that the store is not etcd.

	plan := prints(t, n, uninstall+" --dry-run --force", "device flannel.1", "device cni0", "route unreachable 10.244.2.0/24", "inet twill",
		"/opt/cni/bin/flannel", "10-flannel.conflist", "annotation flannel.alpha.coreos.com/backend-data", "lease.json")
	if diff := cmp.Diff(installed, inventory(n)); diff != "" || !maps.Equal(annotations, n.Object().Annotations) {
		t.Fatalf("a refusal or a dry run changed the node:\n%s", diff)
	}
	done := prints(t, n, uninstall+" --force")
	if diff := cmp.Diff(strings.ReplaceAll(plan, "would remove", "removed"), done); diff != "" {
		t.Errorf("(-planned +done):\n%s", diff)
	}
	if diff := cmp.Diff(before, inventory(n)); diff != "" {
		t.Errorf("(-before twill +after):\n%s", diff)
	}
	if node := n.Object(); len(node.Annotations) != 1 || len(node.Status.Conditions) != 1 {
		t.Errorf("the Node is left with %v and %v", node.Annotations, node.Status.Conditions)
	}
	if again := prints(t, n, uninstall); strings.Contains(again, "removed") || !strings.Contains(again, "set NODE_NAME") {
		t.Errorf("a second run found:\n%s", again)
	}
}

func TestUninstallGivesUpALeaseInEtcd(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Backend: "host-gw"})
	n, before := stranger(c)
	c.AddNode()
	n.AddPod().Remove()
	n.Agent.Stop()
	var store []string
	for _, arg := range n.Agent.Args {
		if strings.Contains(arg, "etcd-") {
			store = append(store, arg)
		}
	}
	prints(t, n, "uninstall "+strings.Join(store, " "), "removed etcd key")
	if diff := cmp.Diff(before, inventory(n)); diff != "" {
		t.Errorf("(-before twill +after):\n%s", diff)
	}
	if left, err := c.Etcd.Client.Get(t.Context(), lab.EtcdPrefix+"/subnets/", clientv3.WithPrefix()); err != nil || left.Count != 1 {
		t.Errorf("want only the other node's lease; got %v, %v", left, err)
	}
}
