package repair_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// A damage is a shell command that breaks a node's way to one peer.
type damage struct {
	// kind and fault are what the log should say of its repair.
	kind, fault, command string
}

var damages = []damage{
	{"route", "missing", "ip route del $subnet"},
	{"route", "changed to", "ip route replace $subnet via $gateway"},
	{"route", "changed to", "ip route replace blackhole $subnet"},
	{"route", "missing", "ip $family route flush proto 116"},
	{"route", "not in the plan", "ip route add $unused dev $device proto 116"},
	{"neighbor", "missing", "ip neigh del $hop dev $device"},
	{"neighbor", "changed to", "ip neigh replace $hop dev $device lladdr 02:00:00:00:00:99 nud permanent"},
	{"neighbor", "changed to", "ip neigh replace $hop dev $device lladdr $mac nud stale"},
	{"fdb", "missing", "bridge fdb del $mac dev $device"},
	{"fdb", "changed to", "bridge fdb replace $mac dev $device dst $gateway"},
	{"device", "down", "ip link set $device down"},
	{"route", "missing", "ip link set $device down; ip link set $device up"},
	{"device", "addresses changed", "ip addr flush dev $device scope global"},
	{"device", "MAC changed", "ip link set $device address 02:00:00:00:98:$number"},
	{"device", "MTU changed", "ip link set $device mtu 1300"},
	{"device", "missing", "ip link del $device"},
	{"bridge", "down", "ip link set cni0 down"},
	{"bridge", "without its route", "ip route del $own dev cni0"},
	{"bridge", "without its gateway", "ip $family addr flush dev cni0 scope global"},
	{"sysctl", "turned off", "echo 0 > /proc/sys/net/$forwarding"},
	{"file", "missing", "rm " + lab.SubnetEnvPath},
}

// script fills in a damage's command.
func (d damage) script(c *lab.Cluster, n, peer *lab.Node, family lab.Family) string {
	var data struct{ VtepMAC string }
	_ = json.Unmarshal([]byte(peer.Object().Annotations[dataKeys[family]]), &data) // With none, the command fails.
	subnet := peer.PodCIDRs[family]
	return fmt.Sprintf("number=%02d own=%s device=%s family=%s subnet=%s hop=%s mac=%s gateway=%s unused=%s forwarding=%s; %s",
		n.PodCIDRs[lab.IPv4].Addr().As4()[2], n.PodCIDRs[family], devices[family], [...]string{"-4", "-6"}[family], subnet, subnet.Addr(), data.VtepMAC, c.Underlay.Gateway(family),
		c.Subnet(family, 250), [...]string{"ipv4/ip_forward", "ipv6/conf/all/forwarding"}[family], d.command)
}

// paused runs f while the agent is frozen, so that it sees only the outcome.
func paused(n *lab.Node, f func()) {
	n.Agent.Signal(unix.SIGSTOP)
	defer n.Agent.Signal(unix.SIGCONT)
	f()
}

func TestDamageHealsAndIsLoggedOnce(t *testing.T) {
	t.Parallel()
	for _, family := range lab.DualStack {
		t.Run(family.String(), func(t *testing.T) {
			p := newPair(t)
			lease := p.a.Object().Annotations[dataKeys[family]]
			for i, d := range damages {
				if i%5 == 4 {
					p.a.Agent.Restart() // So many repairs in a row would look like a fight.
				}
				// The agent answers this between passes, so the last repair's lines are all out.
				lab.Eventually(t, func() error { _, err := p.a.Get(lab.HealthURL + "/metrics"); return err })
				before := len(p.a.Agent.Log())
				paused(p.a, func() { p.a.Sh("%s", d.script(p.Cluster, p.a, p.b, family)) })
				repairs := func() int {
					return len(slices.DeleteFunc(strings.Split(p.a.Agent.Log()[before:], "\n"), func(line string) bool {
						return !strings.Contains(line, "msg=repaired kind="+d.kind) || !strings.Contains(line, d.fault)
					}))
				}
				equal(t, "the count of lines about `"+d.command+"`", 1, repairs)
				p.works(t)
				if repairs() != 1 {
					t.Errorf("`%s` was logged more than once:\n%s", d.command, p.a.Agent.Log()[before:])
				}
			}
			if now := p.a.Object().Annotations[dataKeys[family]]; now != lease {
				t.Errorf("the lease went from %s to %s", lease, now)
			}
		})
	}
}

func TestABridgeThatBrokeWhileTheAgentWasDownIsMended(t *testing.T) {
	p := newPair(t)
	p.a.Agent.Kill()
	p.a.Sh("ip addr flush dev cni0; ip link set cni0 down")
	p.a.Agent.Start()
	p.works(t)
}

// The second flush leaves the table just as the agent last saw it.
func TestLegacyIptablesHealsFlushAfterFlush(t *testing.T) {
	p := newPair(t)
	p.a.Sh("iptables-legacy -w -P FORWARD DROP")
	for range 3 {
		p.a.Sh("iptables-legacy -w -F")
		equal(t, "the number of twill's rules", 2, func() int { return strings.Count(p.a.Sh("iptables-legacy -w -S"), "twill") })
	}
	p.works(t)
}

func TestARouteThatHidesOursIsRemoved(t *testing.T) {
	p := newPair(t)
	p.a.Sh("ip route prepend %s via %s", p.b.PodCIDRs[lab.IPv4], p.Underlay.Gateway(lab.IPv4))
	p.works(t)
}

func TestTheDeviceReturnsWithItsNIC(t *testing.T) {
	p := newPair(t)
	lease := p.a.Annotation("backend-data")
	p.a.Run("ip", "link", "del", "eth0")
	unready(t, p.a, "no interface has an address")
	p.Underlay.Connect(p.a)
	p.b.Sh("ip neigh flush dev eth0") // The new NIC has a new MAC.
	p.Outside.Sh("ip neigh flush dev eth0")
	p.works(t)
	if now := p.a.Annotation("backend-data"); now != lease {
		t.Errorf("the lease went from %s to %s", lease, now)
	}
}

// renumber moves a node to a new address in one family.
func renumber(c *lab.Cluster, n *lab.Node, family lab.Family, host int) {
	bits, next := c.Underlay.Prefix(family).Bits(), c.Underlay.Addr(family, host)
	n.Sh("ip addr del %s/%d dev eth0; ip addr add %s/%[2]d dev eth0 %[4]s; ip route replace default via %s",
		n.IPs[family], bits, next, [...]string{"", "nodad"}[family], c.Underlay.Gateway(family))
	n.IPs[family] = next
}

func TestANewAddressIsPublishedAndPeersFollowInThatFamilyAlone(t *testing.T) {
	p := newPair(t)
	other := p.podB.Stream(p.podA.Echo(lab.IPv4))
	renumber(p.Cluster, p.a, lab.IPv6, 77)
	equal(t, "public-ipv6", p.a.IP(lab.IPv6).String(), func() string { return p.a.Annotation("public-ipv6") })
	p.works(t)
	if loss := other.Stop(); loss.Lost > 0 {
		t.Errorf("a change in IPv6 cost IPv4 %+v", loss)
	}
	renumber(p.Cluster, p.a, lab.IPv4, 77)
	equal(t, "public-ip", p.a.IP(lab.IPv4).String(), func() string { return p.a.Annotation("public-ip") })
	p.works(t)
}

func TestANewUnderlayMTUReachesNewPods(t *testing.T) {
	p := newPair(t)
	for _, mtu := range []int{1400, 9000} {
		var pods []*lab.Pod
		for _, n := range []*lab.Node{p.a, p.b} {
			n.Sh("ip link set eth0 mtu %d", mtu)
		}
		for _, n := range []*lab.Node{p.a, p.b} {
			equal(t, "FLANNEL_MTU", fmt.Sprint(mtu-70), func() string { return n.SubnetEnv()["FLANNEL_MTU"] })
			pods = append(pods, n.AddPod())
		}
		for _, family := range lab.DualStack {
			lab.Eventually(t, func() error {
				return pods[0].Ping(pods[1].IP(family), lab.PingOptions{Size: mtu - 70, DontFragment: true})
			})
			if pods[0].Ping(pods[1].IP(family), lab.PingOptions{Size: mtu - 69, DontFragment: true}) == nil {
				t.Errorf("%s: a packet over the MTU of %d passed whole", family, mtu-70)
			}
		}
	}
}

func TestSwitchesThatCannotBeSetMakeTheNodeUnready(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	// A read-only view of the real switches, at first without br_netfilter's.
	n := c.AddNode(lab.NodeOptions{Stopped: true, Flags: []string{"--sysctl-dir=/run/sysctl"}})
	show := func(dir string) {
		n.Sh("mkdir -p /run/sysctl/net/%[1]s; mount --bind /proc/sys/net/%[1]s /run/sysctl/net/%[1]s; mount -o remount,bind,ro /run/sysctl/net/%[1]s", dir)
	}
	show("ipv4")
	n.Sysctl("net/ipv4/ip_forward", "0")
	n.Agent.Launch()
	unready(t, n, "run `sysctl -w net.ipv4.ip_forward=1`")
	n.Sysctl("net/ipv4/ip_forward", "1")
	unready(t, n, "run `modprobe br_netfilter`")
	n.Sysctl("net/bridge/bridge-nf-call-iptables", "1")
	show("bridge")
	n.Agent.WaitReady()
	lab.Reach(t, n.AddPod(), c.Outside)
}

func TestTurningOnIPv6ForwardingKeepsRouterAdvertisements(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Options{Families: lab.IPv6Only}).AddNode(lab.NodeOptions{Stopped: true})
	n.Sysctl("net/ipv6/conf/all/forwarding", "0")
	n.Sysctl("net/ipv6/conf/eth0/accept_ra", "1")
	n.Agent.Start()
	if got := n.Sh("cat /proc/sys/net/ipv6/conf/all/forwarding /proc/sys/net/ipv6/conf/eth0/accept_ra"); !slices.Equal(strings.Fields(got), []string{"1", "2"}) {
		t.Errorf("forwarding and accept_ra are %q", got)
	}
}

func TestAFightIsReportedOnceAndEndsInARepair(t *testing.T) {
	p := newPair(t)
	const warning = "another program keeps changing route"
	lab.Eventually(t, func() error {
		_, _ = p.a.Exec("ip", "route", "del", p.b.PodCIDRs[lab.IPv4].String()) // It fails while twill holds back.
		if body, _ := p.a.Get(lab.HealthURL + "/readyz"); !strings.Contains(body, "backing off") {
			return fmt.Errorf("/readyz says %q", body)
		}
		return nil
	})
	p.works(t)
	if said := strings.Count(p.a.Agent.Log(), warning); said != 1 {
		t.Errorf("the log says %q %d times", warning, said)
	}
}

func TestDamageLostInAFloodOfEventsHeals(t *testing.T) {
	p := newPair(t)
	var flood strings.Builder
	for i := range 5000 {
		fmt.Fprintf(&flood, "route add blackhole 198.18.%d.%d table 7\n", i/256, i%256)
	}
	p.a.WriteFile("/run/flood", flood.String())
	paused(p.a, func() {
		p.a.Sh("ip -batch /run/flood; ip route del %s", p.b.PodCIDRs[lab.IPv4])
		// The ninth column counts the events that a socket has dropped.
		if dropped := p.a.Sh(`awk 'NR > 1 && $2 == 0 && $9 > 0' /proc/thread-self/net/netlink`); dropped == "" {
			t.Fatal("the flood overflowed no socket")
		}
	})
	p.works(t)
	p.a.Sh("ip route del %s", p.b.PodCIDRs[lab.IPv4]) // The new subscription must work too.
	p.works(t)
}
