package cni_test

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/cnistate"
	"twill/internal/lab"
)

func withHostPort(number int) lab.PodOptions {
	return lab.PodOptions{Unlisted: true, Ports: []corev1.ContainerPort{
		{HostPort: int32(number), ContainerPort: lab.EchoPort},
		{HostPort: int32(number), ContainerPort: lab.EchoPort, Protocol: corev1.ProtocolUDP},
	}}
}

func TestAgentMovesAFlowThatBeganWithoutTheHostPort(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	n := c.AddNode()
	n.AddPod(lab.PodOptions{Unlisted: true, Ports: []corev1.ContainerPort{{HostPort: 5353, ContainerPort: lab.EchoPort, Protocol: corev1.ProtocolUDP}}})
	n.Agent.Stop()
	n.Sh("nft delete table inet twill_cni")
	client, to := listen(t, c.Outside, "udp", ":5000"), net.UDPAddrFromAddrPort(at(n.IPs[0], 5353))
	deliver(t, client, []byte{1}, to, listen(t, n.Host, "udp", ":5353"))
	n.Agent.Start()
	deliver(t, client, []byte{2}, to, client) // Only the pod answers.
}

func TestAgentRestoresThePluginsRules(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack, Flags: []string{"--ip-masq=false"}})
	n := c.AddNode()
	p := n.AddPod(withHostPort(8080))
	works := func() {
		t.Helper()
		for _, family := range lab.DualStack {
			for _, protocol := range lab.Protocols {
				c.Outside.WaitDial(protocol, at(n.IP(family), 8080))
			}
			lab.Eventually(t, func() error {
				if source, err := p.Dial("udp", c.Outside.Echo(family)); err != nil || source == n.IP(family) {
					return err
				}
				return fmt.Errorf("%s is not masqueraded", family)
			})
		}
		n.WaitDial("tcp", localhost(8080))
	}
	works()

	// Pods that come and go are no damage.
	churn := func(i int) error {
		q := n.NewPod(withHostPort(9000 + i))
		if err := q.Add(); err != nil {
			return err
		}
		return q.Del()
	}
	concurrently(t, 8, churn)
	wantNoText(t, n.Agent.Log(), "host ports")

	for _, damage := range []string{
		"flush ruleset",
		"flush table inet twill_cni",
		"flush map inet twill_cni ports6",
		"insert rule inet twill_cni host_ports return",
		"add table inet twill_cni '{ flags dormant; }'",
	} {
		n.Sh("nft %s", damage)
		works()
	}
	wantText(t, n.Agent.Log(), "host ports", "by nft")

	n.Agent.Stop()
	n.Sh("nft flush ruleset")
	n.Agent.Start()
	works()

	// Reloads amid ADDs and DELs lose no port, and bring none back.
	concurrently(t, 10, func(i int) error {
		if i%5 == 4 {
			_, err := n.Exec("nft", "flush", "ruleset")
			return err
		}
		return churn(i)
	})
	works()
	lab.Eventually(t, func() error {
		if table := n.Sh("nft list ruleset"); strings.Contains(table, " . 900") {
			return fmt.Errorf("a deleted pod's port is in %s", table)
		}
		return nil
	})
}

func TestAgentDoesNotGoOverThePluginsWork(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Options{Etcd: true}).AddNode()
	n.AddPod(withHostPort(8080))
	// Only a replay would notice this, and it would end the port.
	n.Sh("rm %s/*.ports.json", cnistate.RuleDir)
	n.AddPod(withHostPort(8081))

	// The agent hears of changes in order, so by a second repair it has acted on the plugin's.
	for range 2 {
		n.Sh("nft delete table inet twill")
		lab.Eventually(t, func() error {
			_, err := n.Exec("nft", "list", "table", "inet", "twill")
			return err
		})
	}
	wantText(t, n.Sh("nft list map inet twill_cni ports4"), "8080", "8081")
}

func TestBridgeFollowsTheNodesSubnetAndMTU(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	n := c.AddNode()
	old := n.AddPod()
	waitForBridge := func(words ...string) {
		t.Helper()
		lab.Eventually(t, func() error {
			state := n.Sh("ip address show cni0; cat %s", lab.SubnetEnvPath)
			for _, word := range words {
				if !strings.Contains(state, word) {
					return fmt.Errorf("%q is not in %s", word, state)
				}
			}
			return nil
		})
	}
	n.Sh("ip address add 192.0.2.1/24 dev cni0; ip link set eth0 mtu 1400")
	waitForBridge("mtu 1330", "FLANNEL_MTU=1330")
	n.Sh("ip link set eth0 mtu 1500")
	waitForBridge("mtu 1430", "FLANNEL_MTU=1430")

	former := n.PodCIDRs
	n.Unregister()
	n.PodCIDRs = []netip.Prefix{c.Subnet(lab.IPv4, 9), c.Subnet(lab.IPv6, 9)}
	n.Register()
	waitForBridge("inet 10.244.9.1/24", "inet6 fd00:244:0:9::1/64", "192.0.2.1", "FLANNEL_SUBNET=10.244.9.1/24")

	// The old subnet is reachable at its new owner before any pod starts here.
	heir := c.AddNode(lab.NodeOptions{PodCIDRs: former}).AddPod()
	lab.Reach(t, n, heir)
	lab.Reach(t, n.AddPod(), heir)
	old.Remove()
}

func TestPluginWorksWithFlannelsAgent(t *testing.T) {
	t.Parallel()
	lab.NeedFlannel(t)
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(2, lab.NodeOptions{Flannel: true})
	nodes[0].InstallPlugins(lab.Twill)
	ours, theirs := nodes[0].AddPod(withHostPort(8080)), nodes[1].AddPod()
	lab.Mesh(t, ours, theirs)
	for _, address := range nodes[0].IPs {
		c.Outside.WaitDial("tcp", at(address, 8080))
	}
	ours.Remove()
}
