// Package operate_test uses twill's commands as an operator would.
package operate_test

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"twill/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// pair is a cluster of two nodes with a pod each.
type pair struct {
	*lab.Cluster
	a, b       *lab.Node
	podA, podB *lab.Pod
}

func newPair(t *testing.T, options ...lab.Options) pair {
	t.Helper()
	t.Parallel()
	c := lab.New(t, options...)
	nodes := c.AddNodes(2)
	p := pair{c, nodes[0], nodes[1], nodes[0].AddPod(), nodes[1].AddPod()}
	lab.Mesh(t, p.podA, p.podB)
	return p
}

func containsAll(text string, wants []string) error {
	for _, want := range wants {
		if !strings.Contains(text, want) {
			return fmt.Errorf("no %q in:\n%s", want, text)
		}
	}
	return nil
}

// diagnoses waits until the doctor fails, with one line that holds all the words.
func diagnoses(t *testing.T, n *lab.Node, args []string, words ...string) string {
	t.Helper()
	var output string
	lab.Eventually(t, func() (err error) {
		output, err = n.Twill(append([]string{"doctor"}, args...)...)
		for line := range strings.Lines(output) {
			if err != nil && strings.HasPrefix(line, "FAULT") && containsAll(line, words) == nil {
				return nil
			}
		}
		return fmt.Errorf("want a failure, and a fault with %q; got:\n%s", words, output)
	})
	return output
}

// healthy waits until the doctor finds nothing.
func healthy(t *testing.T, n *lab.Node, args ...string) string {
	t.Helper()
	var output string
	lab.Eventually(t, func() (err error) {
		if output, err = n.Twill(append([]string{"doctor"}, args...)...); err != nil || strings.Contains(output, "FAULT") {
			return fmt.Errorf("the doctor finds fault:\n%s", output)
		}
		return nil
	})
	return output
}

// dropOnSwitch has the underlay drop frames, until the returned function is called.
func dropOnSwitch(c *lab.Cluster, match string) (lift func()) {
	c.Underlay.Switch.Sh("nft 'table bridge fault { chain c { type filter hook forward priority 0; %s drop; }; }'", match)
	return func() { c.Underlay.Switch.Sh("nft delete table bridge fault") }
}

func TestAHealthyNodeGetsNoWarning(t *testing.T) {
	t.Parallel()
	for _, options := range []lab.Options{
		{Families: lab.DualStack, KubeProxy: "iptables"}, {Families: lab.DualStack, Backend: "host-gw"}, {Backend: "udp", Etcd: true},
	} {
		t.Run("backend="+options.Backend, func(t *testing.T) {
			p := newPair(t, options)
			p.AddNode() // One that has had no pod.
			peers := 2 * len(p.Options.Families)
			lab.Eventually(t, func() error {
				return containsAll(healthy(t, p.a), []string{fmt.Sprintf("%d of %[1]d pinged, and all answer", peers)})
			})
		})
	}
}

func TestTheDoctorTellsABlockedPortFromABlackHoleFromADeadPeer(t *testing.T) {
	p := newPair(t, lab.Options{Families: lab.DualStack})
	p.AddNode()
	lift := dropOnSwitch(p.Cluster, "udp dport 8472")
	const both = "node2 (192.168.50.12, fd00:50::12), node3 (192.168.50.13, fd00:50::13)"
	if output := diagnoses(t, p.a, nil, "pings reach "+both, "UDP port 8472 is blocked"); strings.Count(output, "is blocked") != 1 {
		t.Errorf("want one line for all peers and families:\n%s", output)
	}
	lift()

	lift = dropOnSwitch(p.Cluster, "ip length > 1400") // Pods' 1430 bytes are 1480 there.
	diagnoses(t, p.a, nil, "MTU black hole on the way to node2 (192.168.50.12), node3 (192.168.50.13):", "by 80 bytes")
	lift()
	healthy(t, p.a)

	p.b.Run("ip", "link", "set", "eth0", "down")
	diagnoses(t, p.a, nil, "no answer from node2 (192.168.50.12, fd00:50::12), inside", "is down")
}

func TestTheDoctorSeesThatTheNetworkDropsPodsAddresses(t *testing.T) {
	p := newPair(t, lab.Options{Backend: "host-gw"})
	dropOnSwitch(p.Cluster, "ip daddr "+p.Network(lab.IPv4).String())
	diagnoses(t, p.a, nil, "pings reach node2", "source and destination checks")
}

func TestTheDoctorNamesFaultsOnTheNode(t *testing.T) {
	p := newPair(t)
	p.a.WriteFile("/etc/cni/net.d/05-rival.conflist", `{"name": "rival", "cniVersion": "1.0.0", "plugins": [{"type": "rival"}]}`)
	p.a.Sh("nft 'table inet firewalld { chain filter_FORWARD { type filter hook forward priority 10; reject; }; }'")
	p.b.Agent.Stop()
	p.b.Patch(`{"metadata": {"annotations": {"flannel.alpha.coreos.com/backend-data": %q}}}`, p.a.Annotation("backend-data"))
	output := diagnoses(t, p.a, nil, "node2 and this node, node1, both claim the MAC address")
	if err := containsAll(output, []string{"05-rival.conflist comes before 10-flannel.conflist", "inet firewalld", "firewall-cmd --permanent"}); err != nil {
		t.Error(err)
	}
}

func TestTheDoctorChecksWhatItCanWithNoAgent(t *testing.T) {
	t.Parallel()
	n := lab.New(t).AddNode()
	n.AddPod()
	n.Sh("rm %s/flannel", lab.PluginDir)
	diagnoses(t, n, nil, "has no flannel plugin")
	n.Sh("rm %s", lab.ConflistPath)
	diagnoses(t, n, nil, "holds no CNI configuration")
	n.Agent.Stop()
	n.Sh("ip link set cni0 down")
	n.Sysctl("net/ipv4/ip_forward", "0")
	n.Sh("mount -t tmpfs none /proc/sys/net/bridge") // As if the module were not loaded.
	n.Sh("nft 'table inet other { chain c { type filter hook forward priority 0; policy drop; }; }'")
	output := diagnoses(t, n, nil, "no twill agent is running")
	if err := containsAll(output, []string{"sysctl -w net.ipv4.ip_forward=1", "modprobe br_netfilter", "inet other", "cni0 is down"}); err != nil {
		t.Error(err)
	}
	n.Sh("rm %s", lab.SubnetEnvPath)
	diagnoses(t, n, nil, "pods cannot start without", lab.SubnetEnvPath)
}

func TestTheDoctorNamesBadRanges(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Networks: []netip.Prefix{netip.MustParsePrefix("192.168.0.0/16")}})
	podCIDR := func(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }

	small := c.AddNode(lab.NodeOptions{PodCIDRs: podCIDR("192.168.1.0/29")})
	diagnoses(t, small, nil, "192.168.0.0/16 overlaps the underlay, 192.168.50.0/24 on eth0")
	for range 5 {
		small.AddPod()
	}
	diagnoses(t, small, nil, "192.168.1.0/29 is nearly full (5 of 5 addresses)")

	stray := c.AddNode(lab.NodeOptions{Stopped: true, PodCIDRs: podCIDR("172.30.0.0/24")})
	stray.Agent.Launch()
	diagnoses(t, stray, nil, "172.30.0.0/24", "is outside the pod network", "set Network")
}

func TestTheDoctorSeesConntrackFillUp(t *testing.T) {
	t.Parallel()
	n := lab.New(t).AddNode()
	// The real limit is the whole machine's, so the node is shown a lower one.
	const limit = 500
	n.WriteFile("/run/limit", strconv.Itoa(limit))
	n.Sh("mount --bind /run/limit /proc/sys/net/netfilter/nf_conntrack_max")
	healthy(t, n)
	n.Must(func() error {
		socket, err := net.ListenUDP("udp", nil)
		if err != nil {
			return err
		}
		defer socket.Close()
		for port := 20000; port < 20000+limit && err == nil; port++ {
			_, err = socket.WriteToUDP(nil, &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
		}
		return err
	})
	diagnoses(t, n, nil, "connection table is nearly full", "nf_conntrack_max")
}
