package fastpath_test

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/subsystem/fastpath"
)

func TestEstablishedFlowsSkipNetfilter(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]lab.Options{
		"vxlan":         {},
		"clsact":        {Flags: []string{withoutPins}},
		"host-gw":       {Backend: "host-gw"},
		"DirectRouting": {Backend: `{"Type": "vxlan", "DirectRouting": true}`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			options.Families = lab.DualStack
			p := newPair(t, options)
			var chats []*chat
			for _, family := range lab.DualStack {
				chats = append(chats, startChats(t, p.client, p.server.Echo(family), p.service(p.server.Echo(family)))...)
			}
			waitAllFast(chats, p.nodes...)

			for _, n := range p.nodes {
				lab.Eventually(t, func() error {
					before := counter(n.Host, "forwarded")
					chats[0].waitEchoes(30)
					if seen := counter(n.Host, "forwarded") - before; seen > 60 {
						return fmt.Errorf("netfilter on %s saw %d packets while 8 flows had about 30 echoes each", n, seen)
					}
					return nil
				})
			}
			for _, c := range chats {
				c.wantNoLoss()
			}
			p.wantNothingInvalid()
		})
	}
}

func TestFlowsWithinANodeAndMasqueradedOnes(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Families: lab.DualStack})
	node, neighbour := p.nodes[0], addBusyPod(t, p.nodes[0])
	// As kube-proxy does with --masquerade-all, and for a pod that reaches itself.
	node.Sh("nft add rule inet test masquerading ct status dnat masquerade fully-random")
	chats := slices.Concat(
		startChats(t, p.client, neighbour.Echo(lab.IPv4), neighbour.Echo(lab.IPv6)),
		startChats(t, p.client, p.service(p.server.Echo(lab.IPv4)), p.service(p.server.Echo(lab.IPv6))),
		startChats(t, p.client, p.service(p.client.Echo(lab.IPv4))))
	waitAllFast(chats, node)
	for _, c := range chats {
		c.waitEchoes(20)
		c.wantNoLoss()
	}
	p.wantNothingInvalid()
}

// A bridge has conntrack look at a packet before the programs do. The pod's own
// conntrack must still see it afresh, as a sidecar's redirection needs.
func TestTheUnderlayMayBeABridge(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Options{Etcd: true})
	bridged := c.AddNode(lab.NodeOptions{Stopped: true})
	bridged.Sh(`ip link add br0 up type bridge; ip address flush dev eth0; ip link set eth0 master br0
		ip address add %s/24 dev br0; ip route add default via %s`, bridged.IP(lab.IPv4), c.Underlay.Gateway(lab.IPv4))
	bridged.Agent.Start()
	p := pairOf(t, c, c.AddNode(), bridged)
	p.server.Sh("nft 'add table ip test; add chain ip test in { type nat hook prerouting priority -100; }; add rule ip test in th dport 1000 meta l4proto { tcp, udp } redirect to %d'", lab.EchoPort)
	for _, c := range startChats(t, p.client, netip.AddrPortFrom(p.server.IP(lab.IPv4), 1000)) {
		c.waitFast(p.nodes...)
		// Only what is sent through the veth is cleaned on every kernel.
		sent := linkOf(t, bridged, vethOf(t, p.server)).Statistics.TxPackets
		c.waitEchoes(50)
		if sent = linkOf(t, bridged, vethOf(t, p.server)).Statistics.TxPackets - sent; sent < 48 {
			t.Errorf("%d of 50 messages went through the pod's veth", sent)
		}
		c.wantNoLoss()
	}
	p.waitWrapping(lab.IPv4)
}

func TestTheOtherEndMayBeFlannel(t *testing.T) {
	t.Parallel()
	lab.NeedFlannel(t)
	c := newCluster(t, lab.Options{Families: lab.DualStack})
	// The client's veth is upstream's work too.
	node := c.AddNode()
	node.InstallPlugins(lab.Flannel)
	p := coldPairOf(t, c, node, c.AddNode(lab.NodeOptions{Flannel: true}))
	makeBusy(t, p.client)
	for _, c := range startChats(t, p.client, p.server.Echo(lab.IPv4), p.server.Echo(lab.IPv6)) {
		c.waitFast(node)
		c.waitEchoes(20)
		c.wantNoLoss()
	}
}

func TestOnlyWhatConntrackCanSpareIsAdmitted(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	const unanswered, untracked, helped, marked = 1001, 1002, 1003, 1004
	for _, port := range []uint16{unanswered, untracked, helped, marked} {
		p.server.Serve(port)
	}
	to := func(port uint16) netip.AddrPort { return netip.AddrPortFrom(p.server.IP(lab.IPv4), port) }
	oneWay := dial(t, p.client.Host, "udp", to(unanswered))
	p.server.Sh("nft 'add table ip test; add chain ip test in { type filter hook input priority 0; }; add rule ip test in udp dport %d drop'", unanswered)
	p.nodes[0].Sh(`nft -f - <<END
table inet special {
	ct helper ftp { type "ftp" protocol tcp; }
	chain raw {
		type filter hook prerouting priority raw
		udp dport %[1]d notrack
		udp sport %[1]d notrack
	}
	chain helpers {
		type filter hook prerouting priority filter
		tcp dport %[2]d ct helper set "ftp"
		meta l4proto tcp ct original proto-dst %[3]d meta mark set 0x400
	}
}
END`, untracked, helped, marked)
	refused := map[string]*chat{
		"an unanswered flow":   chatOn(t, oneWay),
		"an untracked flow":    startChat(t, p.client, "udp", to(untracked)),
		"a marked flow":        startChat(t, p.client, "tcp", to(marked)),
		"a flow with a helper": startChat(t, p.client, "tcp", to(helped)),
	}

	// Two that start later, one after the other, give these ample time.
	for range 2 {
		startChat(t, p.client, "tcp", p.server.Echo(lab.IPv4)).waitFast(p.nodes...)
	}
	for name, c := range refused {
		if flows := flowsOf(t, p.nodes[0], c.LocalAddr()); len(flows) > 0 {
			t.Errorf("%s was admitted: %+v", name, flows)
		}
	}
}

// What the tunnel leaves on a large packet would mislead a NIC further on.
func TestTheDeviceUnwrapsLargePacketsForAPodThatForwards(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	router, behind := p.server, listen(t, p.nodes[1].AddPod().Host)
	router.Sysctl("net/ipv4/ip_forward", "1")
	router.Sh(`nft -f - <<END
table ip test {
	chain in { type nat hook prerouting priority -100; tcp dport 1000 dnat to %s; }
	chain out { type nat hook postrouting priority 100; ct status dnat masquerade; }
}
END`, behind.at(lab.IPv4))
	const messages = 200
	unwrapped := func(r responder, to netip.AddrPort) func() int {
		client, server := r.open(t, p.client.Host, 0, to)
		t.Cleanup(func() { _, _ = client.Close(), server.Close() })
		stop := pour(t, client, server)
		waitFast(t, client.LocalAddr(), 2, p.nodes...)
		stop()
		return func() int {
			before := counter(p.nodes[1].Host, "tunnel-in")
			exchangeOften(t, client, server, 5000, messages)
			return counter(p.nodes[1].Host, "tunnel-in") - before
		}
	}
	own := listen(t, router.Host)
	forSocket, forwarded := unwrapped(own, own.at(lab.IPv4)), unwrapped(behind, netip.AddrPortFrom(router.IP(lab.IPv4), 1000))
	lab.Eventually(t, func() error {
		if count := forwarded(); count < messages {
			t.Fatalf("the device unwrapped only %d of %d large packets for a pod that forwards", count, messages)
		}
		if count := forSocket(); count > messages/4 {
			return fmt.Errorf("the device unwrapped %d of %d packets for a socket", count, messages)
		}
		return nil
	})
}

func TestAFullTableMeansTheSlowPath(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node, early := p.nodes[0], startChat(t, p.client, "tcp", p.server.Echo(lab.IPv4))
	early.waitFast(node)

	table := flowTableOf(t, node)
	var late []*chat
	key, value := make([]byte, table.KeySize()), make([]byte, table.ValueSize())
	lab.Eventually(t, func() error {
		// The agent sweeps these out again, sooner or later.
		for i := uint32(0); table.Put(binary.BigEndian.AppendUint32(key[:0], i)[:len(key)], value) == nil; {
			i++
		}
		late = append(late, startChat(t, p.client, "udp", p.server.Echo(lab.IPv4)))
		late[len(late)-1].waitEchoes(50)
		r, err := report(node)
		if must(t, err); r.TableFull == 0 {
			return fmt.Errorf("the status is %+v", r.Status)
		}
		return nil
	})

	early.waitFast(node)
	for _, c := range append(late, early) {
		c.waitEchoes(50)
		c.wantNoLoss()
	}
}

func TestShortConnectionsTakeNoRoom(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	startChat(t, p.client, "tcp", p.server.Echo(lab.IPv4)).waitFast(p.nodes...)
	table := flowTableOf(t, p.nodes[1])
	entries := func() (count int) {
		var key, value []byte
		for all := table.Iterate(); all.Next(&key, &value); {
			count++
		}
		return count
	}
	// A connection during which the thread loses its CPU is not short.
	lab.Eventually(t, func() error {
		before := entries()
		p.connectOften(lab.IPv4)
		if added := entries() - before; added != 0 {
			return fmt.Errorf("%d connections changed the table by %d entries", burst, added)
		}
		return nil
	})
}

func flowTableOf(t *testing.T, n *lab.Node) *ebpf.Map {
	descriptors := n.Sh("grep -hs map_id /proc/%d/fdinfo/* || true", n.Agent.Pid())
	for line := range strings.Lines(descriptors) {
		var id ebpf.MapID
		_, err := fmt.Sscanf(line, "map_id: %d", &id)
		must(t, err)
		table, err := ebpf.NewMapFromID(id)
		must(t, err)
		t.Cleanup(func() { _ = table.Close() })
		if info, err := table.Info(); err == nil && info.Name == "flows" {
			return table
		}
	}
	t.Fatal("the agent has no flow table open")
	return nil
}

func TestBatchedDatagramsArriveOneByOne(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Families: lab.DualStack})
	for _, family := range lab.DualStack {
		c := startChat(t, p.client, "udp", p.service(p.server.Echo(family)))
		c.waitFast(p.nodes...)
		c.wantNoLoss()

		const segment, segments = 50, 10
		setOption(t, c.Conn, unix.SOL_UDP, unix.UDP_SEGMENT, segment)
		for range 20 {
			_, err := c.Write(make([]byte, segment*segments))
			must(t, err)
			for range segments {
				if n := len(receive(t, c.Conn)); n != segment {
					t.Fatalf("an echo of %d bytes, not %d", n, segment)
				}
			}
		}
	}
}

func TestFlowsCommand(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node, service := p.nodes[0], p.service(p.server.Echo(lab.IPv4))
	c := startChat(t, p.client, "tcp", service)
	c.waitFast(node)

	text, err := node.Twill("flows")
	must(t, err)
	veth, tunnel := vethOf(t, p.client), "eth0 vxlan "+p.nodes[1].IP(lab.IPv4).String()
	for _, want := range []string{
		"The fast path is on",
		fmt.Sprintf("tcp %s %s to %s %s %s", c.LocalAddr(), service, p.server.Echo(lab.IPv4), veth, tunnel),
		fmt.Sprintf("tcp %s %s from %s %s %s", p.server.Echo(lab.IPv4), c.LocalAddr(), service, tunnel, veth),
	} {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), want) {
			t.Errorf("no %q in:\n%s", want, text)
		}
	}

	// A closed connection leaves at once.
	c.stop()
	must(t, c.Close())
	lab.Eventually(t, func() error {
		var r fastpath.Report
		text, err := node.Twill("flows", "--json")
		must(t, err)
		must(t, json.Unmarshal([]byte(text), &r))
		if !r.On || r.Packets == 0 || r.Admitted < 2 || len(r.Flows) != 0 {
			return fmt.Errorf("got %s", text)
		}
		return nil
	})
}
