package main

import (
	"fmt"
	"net/netip"
	"strings"

	"twill/internal/lab"
)

type demo struct {
	t *console
	// kubernetes is false where the leases are in etcd.
	kubernetes bool
	cluster    *lab.Cluster
	nodes      []*lab.Node
	pods       []*lab.Pod // one a node
}

var steps = []struct {
	title           string
	run             func(*demo)
	needsKubernetes bool
}{
	{"Start the cluster's servers (a few seconds)", (*demo).startCluster, false},
	{"Start three nodes, each with twill", (*demo).startNodes, false},
	{"Start a pod on each, through the CNI plugin", (*demo).startPods, false},
	{"Send traffic from pod to pod, and out of the cluster", (*demo).sendTraffic, false},
	{"Send traffic to a Service", (*demo).useService, true},
	{"Add a node, and remove it", (*demo).addAndRemoveNode, true},
	{"Ask a node how it is", (*demo).showStatus, false},
	{"Delete a node's tunnel device under traffic", (*demo).breakTunnel, false},
	{"Block the tunnel's port on the switch, and ask the doctor", (*demo).blockPort, false},
}

func (d *demo) startCluster() {
	if d.kubernetes {
		d.cluster = lab.New(d.t, lab.Options{Families: lab.DualStack, KubeProxy: "iptables"})
		say("etcd and kube-apiserver, with deploy/kube-flannel.yml applied")
	} else {
		d.cluster = lab.New(d.t, lab.Options{Families: lab.DualStack, Etcd: true})
	}
	say("pod networks %s and %s, over VXLAN", d.cluster.Network(lab.IPv4), d.cluster.Network(lab.IPv6))
}

func (d *demo) startNodes() {
	d.nodes = d.cluster.AddNodes(3)
	for _, n := range d.nodes {
		showLease(n)
	}
}

func showLease(n *lab.Node) {
	say("%s at %s leases %s and %s", n, n.IP(lab.IPv4), n.Subnet(lab.IPv4), n.Subnet(lab.IPv6))
}

func (d *demo) startPods() {
	for _, n := range d.nodes {
		pod := n.AddPod()
		d.pods = append(d.pods, pod)
		say("%s on %s has %s and %s", pod, n, pod.IP(lab.IPv4), pod.IP(lab.IPv6))
	}
}

func connect(from *lab.Pod, name string, to netip.AddrPort) {
	say("%s -> %-8s %-20s sees %s", from, name, to.Addr(), from.WaitDial("tcp", to))
}

func (d *demo) sendTraffic() {
	lab.Mesh(d.t, d.pods...)
	for _, to := range []*lab.Host{d.pods[1].Host, d.pods[2].Host, d.cluster.Outside} {
		for _, family := range lab.DualStack {
			connect(d.pods[0], to.Name, to.Echo(family))
		}
	}
}

func (d *demo) useService() {
	service := d.cluster.AddService(lab.EchoPort, d.pods[1:]...)
	for _, family := range lab.DualStack {
		connect(d.pods[0], service.Name, service.Addr(family))
	}
}

func (d *demo) addAndRemoveNode() {
	routes := func() string { return d.nodes[0].Sh("ip route show dev flannel.1") }
	showRoutes := func() {
		say("%s's routes into the tunnel:\n     %s", d.nodes[0], strings.ReplaceAll(strings.TrimSpace(routes()), "\n", "\n     "))
	}
	n := d.cluster.AddNode()
	showLease(n)
	connect(d.pods[0], "its pod", n.AddPod().Echo(lab.IPv4))
	showRoutes()

	n.Remove()
	lab.Eventually(d.t, func() error {
		if strings.Contains(routes(), n.PodCIDRs[0].String()) {
			return fmt.Errorf("%s still routes to %s", d.nodes[0], n)
		}
		return nil
	})
	say("%s has left", n)
	showRoutes()
}

// twill shows a command at work on the first node.
func (d *demo) twill(command string) (string, error) {
	say("%s# twill %s", d.nodes[0], command)
	out, err := d.nodes[0].Twill(command)
	for line := range strings.Lines(out) {
		say("%s", strings.TrimSuffix(line, "\n"))
	}
	return out, err
}

func (d *demo) showStatus() {
	if _, err := d.twill("status"); err != nil {
		d.t.Fatalf("%v", err)
	}
}

func (d *demo) blockPort() {
	wire := d.cluster.Underlay.Switch
	wire.Sh("nft 'table bridge fault { chain c { type filter hook forward priority 0; udp dport 8472 drop; }; }'")
	if out, err := d.twill("doctor"); err == nil || !strings.Contains(out, "8472") {
		d.t.Fatalf("the doctor missed the blocked port")
	}
	wire.Sh("nft delete table bridge fault")
	lab.Mesh(d.t, d.pods...)
	say("with the port open, every pod reaches every other again")
}

func (d *demo) breakTunnel() {
	n := d.nodes[0]
	stream := d.pods[0].Stream(d.pods[1].Echo(lab.IPv4))
	logged := len(n.Agent.Log())
	say("%s# ip link del flannel.1", n)
	n.Sh("ip link del flannel.1")
	lab.Mesh(d.t, d.pods...)
	loss := stream.Stop()
	for line := range strings.Lines(n.Agent.Log()[logged:]) {
		_, entry, _ := strings.Cut(strings.TrimSpace(line), "msg=")
		say("twill: %s", entry)
	}
	say("every pod reaches every other again; a stream from %s lost %d of %d packets", d.pods[0], loss.Lost, loss.Sent)
}

func (d *demo) invite() {
	fmt.Println("\n== The cluster runs until Ctrl-C. For a shell, run as root in another terminal:")
	for i, pod := range d.pods {
		say("%-6s %s", pod, pod.Nsenter())
		say("%-6s %s", d.nodes[i], d.nodes[i].Nsenter())
	}
	say("On a node, twill is %s", lab.Binary("twill"))
	if d.kubernetes {
		say("and kubectl takes --kubeconfig=%s", d.cluster.API.Kubeconfig)
	}
}
