package backends

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"twill/backend"
	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/linux/kernel"
	"twill/internal/status"
)

var ipsecKey = strings.Repeat("ipsecPSK", 12)

func ipsecWith(options string) string {
	return `{"Type": "ipsec", "PSK": "` + ipsecKey + `"` + options + `}`
}

// rerunForIPsec is lab.RerunFor, for a test that needs ESP and strongSwan.
func rerunForIPsec(t *testing.T) bool {
	t.Helper()
	sandbox.Tool(t, "/usr/lib/ipsec/charon")
	t.Parallel()
	return lab.RerunFor(t, "xfrm")
}

func newIPsecPair(t *testing.T, r row, far lab.NodeOptions) *pair {
	t.Helper()
	r.device = "flannel.ipsec"
	return newPair(t, r, lab.Options{Backend: r.backend, Families: r.families, Flags: r.flags, Etcd: r.store == etcd}, far)
}

func TestIPsec(t *testing.T) {
	if rerunForIPsec(t) {
		return
	}
	p := newIPsecPair(t, row{backend: ipsecWith(""), families: lab.DualStack, mtu: 1423, routed: true, store: etcd}, lab.NodeOptions{})
	inClear := watchClear(p.near.Node, p.far.Node)
	p.carriesTraffic()
	p.hasRepairedNothing()
	p.renegotiatesWithoutLoss(p.near.Node)
	p.repairs("its policies are flushed", "xfrm-policy", "missing", func() { p.near.Node.Must(netlink.XfrmPolicyFlush) })
	p.repairs("its SAs are flushed", "xfrm-state", "missing", func() { p.near.Node.Must(flushSAs) })
	p.failsClosed()
	if count := inClear(); count != "0" {
		t.Errorf("%s packets left in clear", count)
	}
	if strings.Contains(p.near.Node.Agent.FullLog()+fmt.Sprintf("%s", leaseOf(t, p.cluster, p.near.Node)), ipsecKey) {
		t.Error("the log or the lease holds the preshared key")
	}
	p.uninstallsIPsec()
}

func flushSAs() error { return netlink.XfrmStateFlush(0) }

// outboundSA returns the reqid by which a node sends to its only peer.
func (p *pair) outboundSA(node *lab.Node) int {
	var policies []netlink.XfrmPolicy
	node.Must(func() (err error) {
		policies, err = netlink.XfrmPolicyList(netlink.FAMILY_ALL)
		return err
	})
	for _, policy := range policies {
		if policy.Dir == netlink.XFRM_DIR_OUT && len(policy.Tmpls) == 1 {
			return policy.Tmpls[0].Reqid
		}
	}
	return 0
}

// renegotiatesWithoutLoss restarts an agent, and so its charon, and waits until both nodes send by new SAs.
func (p *pair) renegotiatesWithoutLoss(restarted *lab.Node) {
	p.Log("restart of", restarted)
	before := map[*lab.Node]int{p.near.Node: p.outboundSA(p.near.Node), p.far.Node: p.outboundSA(p.far.Node)}
	p.withoutLoss(func() {
		restarted.Agent.Restart()
		for node, old := range before {
			lab.Eventually(p, func() error {
				if p.outboundSA(node) == old {
					return fmt.Errorf("%s still sends by its old SA", node)
				}
				return nil
			})
		}
	})
	if log := restarted.Agent.Log(); strings.Contains(log, "repaired") {
		p.Errorf("the agent found fault with the last one's work:\n%s", log)
	}
}

func (p *pair) withoutLoss(do func()) {
	p.Helper()
	var streams []*lab.Stream
	for _, family := range p.cluster.Options.Families {
		streams = append(streams, p.far.StreamEvery(10*time.Millisecond, p.near.Echo(family)))
	}
	do()
	for _, stream := range streams {
		stream.WaitFlowing()
		if loss := stream.Stop(); loss.Lost > 0 {
			p.Errorf("packets were lost: %+v", loss)
		} else {
			p.Logf("none of %d datagrams was lost", loss.Sent)
		}
	}
}

// awaitHandshake waits until a node reports one with its only peer.
func (p *pair) awaitHandshake(node *lab.Node) {
	p.Helper()
	lab.Eventually(p, func() error {
		var s status.Status
		err := ask(p.Context(), node, string(status.Endpoint), &s)
		if found := backend.Handshakes.Of(s); len(found) != 1 || found[0].Time.IsZero() {
			return fmt.Errorf("%s reports the handshakes %v: %w", node, found, err)
		}
		return nil
	})
}

// failsClosed leaves the near node with no agent, and so no charon.
func (p *pair) failsClosed() {
	p.Log("with no charon, SA or device")
	node := p.near.Node
	p.awaitHandshake(node)
	node.Agent.Kill()
	send := func() {
		for _, family := range p.cluster.Options.Families {
			if _, err := p.near.DialWithin(100*time.Millisecond, "udp", p.far.Echo(family)); err == nil {
				p.Errorf("%s got an answer in %s", p.near, family)
			}
		}
	}
	node.Must(flushSAs)
	send()
	p.check(node.Netlink().LinkDel(p.link(node, p.device)))
	send()

	// The outside machine routes the far pod's packets, as a network would that knows the subnets.
	p.Log("packets in clear from a peer's subnet")
	far := p.far.Node
	far.Agent.Kill()
	gateway, err := far.Netlink().RouteGet(node.IP(lab.IPv4).AsSlice())
	p.check(err)
	pods := kernel.IPNet(node.Subnet(lab.IPv4))
	p.check(far.Netlink().RouteReplace(&netlink.Route{Dst: pods, Gw: gateway[0].Gw}))
	p.check(p.cluster.Outside.Netlink().RouteReplace(&netlink.Route{Dst: pods, Gw: node.IP(lab.IPv4).AsSlice()}))
	blocked := func() string {
		counters, err := node.ReadFile("/proc/thread-self/net/xfrm_stat")
		p.check(err)
		_, after, _ := strings.Cut(counters, "XfrmInPolBlock")
		return strings.Fields(after)[0]
	}
	before := blocked()
	lab.Eventually(p, func() error {
		_, _ = p.far.DialWithin(100*time.Millisecond, "udp", netip.AddrPortFrom(p.near.IP(lab.IPv4), lab.EchoPort))
		if blocked() == before {
			return fmt.Errorf("%s has refused none", node)
		}
		return nil
	})
}

// uninstallsIPsec takes the far node, which still has its SAs.
func (p *pair) uninstallsIPsec() {
	p.Log("uninstall")
	node := p.far.Node
	out, err := node.Twill("uninstall", "--force", node.Agent.Args[2])
	if err != nil || !strings.Contains(out, "removed the SA") {
		p.Errorf("uninstall: %v\n%s", err, out)
	}
	if left := node.Sh("ip xfrm policy; ip xfrm state; ip -o link show type xfrm; ip rule list table 220; find /run -name .copies -prune -o -name '*charon*' -print -o -name 'strongswan*' -print"); strings.TrimSpace(left) != "" {
		p.Errorf("uninstall left:\n%s", left)
	}
}
