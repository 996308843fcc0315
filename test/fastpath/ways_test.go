package fastpath_test

import (
	"fmt"
	"iter"
	"net/netip"
	"testing"
	"time"

	"twill/internal/lab"
)

// A way is how a client reaches a server, and the nodes that forward its packets.
type way struct {
	client, server *lab.Host
	// to returns the address at which the client finds one of the server's.
	to    func(netip.AddrPort) netip.AddrPort
	nodes []*lab.Node
}

// ways yields each way into, out of and within the pod network.
func (p *pair) ways() iter.Seq2[string, way] {
	outsider, neighbour := p.Underlay.AddHost("outsider"), addBusyPod(p.t, p.nodes[0])
	plain := func(to netip.AddrPort) netip.AddrPort { return to }
	ways := map[string]way{
		"direct":          {p.client.Host, p.server.Host, plain, p.nodes},
		"ClusterIP":       {p.client.Host, p.server.Host, p.service, p.nodes},
		"one node":        {p.client.Host, neighbour.Host, p.service, p.nodes[:1]},
		"egress":          {p.client.Host, outsider, plain, p.nodes[:1]},
		"local NodePort":  {outsider, p.client.Host, p.nodePort, p.nodes[:1]},
		"remote NodePort": {outsider, p.server.Host, p.nodePort, p.nodes},
	}
	return func(yield func(string, way) bool) {
		for name, w := range ways {
			if p.t.Log(name); !yield(name, w) {
				return
			}
		}
	}
}

// nodePort does on the client's node what kube-proxy does for one.
func (p *pair) nodePort(to netip.AddrPort) netip.AddrPort {
	const port = 30080
	ip, family := "ip", lab.IPv4
	if to.Addr().Is6() {
		ip, family = "ip6", lab.IPv6
	}
	node := p.nodes[0]
	node.Sh(`nft 'insert rule inet test services %[1]s daddr %s meta l4proto { tcp, udp } th dport %d dnat %[1]s to %[4]s
		add rule inet test masquerading meta l4proto { tcp, udp } ct original proto-dst %[3]d masquerade fully-random'`, ip, node.IP(family), port, to)
	return netip.AddrPortFrom(node.IP(family), port)
}

func TestBusyConnectionsAreCarriedOnEveryWay(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Families: lab.DualStack})
	for _, n := range p.nodes {
		disableOffload(n.Host, "eth0")
	}
	for _, w := range p.ways() {
		var chats []*chat
		for _, family := range lab.DualStack {
			to := w.to(w.server.Echo(family))
			for _, protocol := range lab.Protocols {
				chats = append(chats, chatOn(t, dial(t, w.client, protocol, to)))
			}
		}
		waitAllFast(chats, p.nodes[0])
		for _, c := range chats {
			if c.LocalAddr().Network() == "tcp" {
				c.size.Store(60_000)
			}
			c.waitEchoes(10)
			c.wantNoLoss()
		}
	}
	p.wantNoBadChecksums()
	p.wantNothingInvalid()
}

// With plain routes, both directions of such a connection enter by the underlay.
func TestANodeWithSilentPodsCarriesANodePort(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Backend: "host-gw"})
	outsider, r := p.Underlay.AddHost("outsider"), listen(t, p.server.Host)
	to := p.nodePort(r.at(lab.IPv4))
	time.Sleep(7 * time.Second) // Until the agent sleeps, and its lease has ended.
	p.waitYoung(r, outsider, to, p.nodes...)
	c := chatOn(t, dial(t, outsider, "tcp", p.nodePort(p.server.Echo(lab.IPv4))))
	c.waitFast(p.nodes[0])
	c.wantNoLoss()
}

// The node's own packets meet its firewall, and skip only the tunnel's device.
func TestANodeReachesARemotePod(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Families: lab.DualStack})
	node, r := p.nodes[0], listen(t, p.server.Host)
	for _, family := range lab.DualStack {
		client, server := r.open(t, node.Host, 0, r.at(family))
		stop := pour(t, client, server)
		waitFast(t, client.LocalAddr(), 2, p.nodes[1])
		stop()
		lab.Eventually(t, func() error {
			before := counter(node.Host, "tunnel-in") + counter(node.Host, "tunnel-out")
			// The device gets 32 frames a second each way.
			const exchanges = 300
			exchangeOften(t, client, server, 64, exchanges)
			if seen := counter(node.Host, "tunnel-in") + counter(node.Host, "tunnel-out") - before; seen > exchanges/3 {
				return fmt.Errorf("netfilter saw %d of the tunnel's packets during %d exchanges", seen, exchanges)
			}
			return nil
		})
		exchange{600_000, 600_000, "client"}.play(t, client, server)
	}
}

func TestPodsOfOneNodeAreCarriedUnderAnyBackend(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Backend: "udp"})
	for _, c := range startChats(t, p.client, addBusyPod(t, p.nodes[0]).Echo(lab.IPv4)) {
		c.waitFast(p.nodes[0])
	}
	for _, c := range startChats(t, p.client, p.server.Echo(lab.IPv4)) {
		c.waitEchoes(100)
		c.wantNoLoss()
	}
}
