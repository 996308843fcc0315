package fastpath_test

import (
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
)

func wantStatus(t *testing.T, n *lab.Node, text string) {
	t.Helper()
	lab.Eventually(t, func() error {
		if status, _ := n.Twill("status"); !strings.Contains(status, text) {
			return fmt.Errorf("no %q in:\n%s", text, status)
		}
		return nil
	})
}

func TestAQuotaHolds(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node := p.nodes[0]
	client, server := p.connect()
	stop := pour(t, client, server)
	waitFast(t, client.LocalAddr(), 2, node)
	const quota = 1 << 20
	node.Sh("nft insert rule inet test forward quota over %d bytes drop", quota)
	time.Sleep(promise)
	stop()

	go func() { _, _ = client.Write(make([]byte, 8*quota)) }()
	got := int64(len(receive(t, server)))
	must(t, server.SetReadDeadline(time.Now().Add(time.Second)))
	if more, _ := io.Copy(io.Discard, server); got+more > quota {
		t.Errorf("%d bytes got through a quota of %d", got+more, quota)
	}
	node.Sh("nft flush chain inet test forward; nft insert rule inet test forward quota over 100 mbytes drop")
	c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
	wantStatus(t, node, "standing aside, because chain forward of nftables table inet test has a quota")
	node.Sh("nft flush chain inet test forward")
	c.waitFast(node)
}

func TestAnIdleNodeStopsStandingAside(t *testing.T) {
	t.Parallel()
	node := newCluster(t, lab.Options{Etcd: true}).AddNode(lab.NodeOptions{Stopped: true})
	node.Sh("nft 'table inet test { chain forward { type filter hook forward priority 0; quota 1 mbytes; }; }'")
	node.Agent.Start()
	node.Agent.WaitLog("the fast path stands aside")
	node.Sh("nft delete table inet test")
	node.Agent.WaitLog("the fast path no longer stands aside")
}

func TestLimitsOnNewConnectionsAndOnLoggingCostNothing(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	p.nodes[0].Sh(`nft add rule inet test forward ct state new limit rate over 100000/second drop
		iptables-nft -A FORWARD -m limit --limit 1/hour -j NFLOG; iptables-nft -A INPUT -p icmp -m limit --limit 1/s -j ACCEPT`)
	r := listen(t, p.server.Host)
	time.Sleep(promise)
	p.waitYoung(r, p.client.Host, r.at(lab.IPv4), p.nodes[0])
	waitAllFast(startChats(t, p.client, p.server.Echo(lab.IPv4)), p.nodes[0])
}

// The first rule would take a short connection's last packet for a reset. The
// second puts its entry where the agent does not look.
func TestShortConnectionsStayOnTheSlowPathForRulesThatNeedThem(t *testing.T) {
	t.Parallel()
	for what, rule := range map[string]string{
		"a match on how connections end": "add rule inet test forward tcp flags rst drop",
		"a conntrack zone":               "add chain inet test raw { type filter hook prerouting priority raw; }; add rule inet test raw meta l4proto tcp ct zone set 5",
	} {
		t.Run(what, func(t *testing.T) {
			t.Parallel()
			p := newPair(t, lab.Options{})
			node, r := p.nodes[1], listen(t, p.server.Host)
			p.waitYoung(r, p.client.Host, r.at(lab.IPv4), node)
			node.Sh("nft '%s'", rule)
			time.Sleep(promise)
			for _, pause := range []time.Duration{0, promise} {
				client, server := r.open(t, p.client.Host, 0, r.at(lab.IPv4))
				exchangeOften(t, client, server, 100, 1)
				time.Sleep(pause)
				exchange{100, 100, "lingering"}.play(t, client, server)
			}
			p.wantNothingInvalid()
			wantStatus(t, node, "of nftables table inet test has "+what)
		})
	}
}

var byteCount = regexp.MustCompile(`bytes=\d+`)

func TestConntracksCountsStayTrue(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node := p.nodes[0]
	startChat(t, p.client, "udp", p.server.Echo(lab.IPv4)).waitFast(node)
	node.Sysctl("net/netfilter/nf_conntrack_acct", "1")
	time.Sleep(promise)
	client, server := p.connect()
	stop := pour(t, client, server)
	startChat(t, p.client, "udp", p.server.Echo(lab.IPv4)).waitFast(p.nodes[1])
	stop()
	const size = 4 << 20
	send(t, client, server, size)
	line := entry(node, client.LocalAddr())
	if counted, _ := strconv.Atoi(strings.TrimPrefix(byteCount.FindString(line), "bytes=")); counted < size {
		t.Errorf("%d bytes were sent, and conntrack has %s", size, line)
	}
	wantStatus(t, node, "standing aside, because nf_conntrack_acct is on")
}

// While nothing changes, a flow needs no probe each second.
func TestAnActionLastsUntilSomethingChanges(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node := p.nodes[0]
	node.Agent.WaitLog("the fast path is on")
	c := startChat(t, p.client, "udp", p.service(p.server.Echo(lab.IPv4)))
	waitUnseen := func() {
		c.waitFast(node)
		lab.Eventually(t, func() error {
			before := counter(node.Host, "forwarded")
			time.Sleep(promise * 3 / 2)
			if seen := counter(node.Host, "forwarded") - before; seen > 0 {
				return fmt.Errorf("netfilter saw %d packets", seen)
			}
			return nil
		})
	}
	c.waitEchoes(1)
	// From here on only conntrack's entry leads to the server.
	node.Sh("nft flush chain inet test services")
	waitUnseen()
	node.Sh("conntrack -D -p udp --dport %d", servicePort)
	c.waitSilence()

	c.stop()
	node.Sh("iptables-legacy -t mangle -L") // From now on the table exists, with no rules.
	c = startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
	for _, change := range [][2]string{
		{"ip rule add to %s prohibit", "ip rule del to %s prohibit"},
		{"iptables-legacy -t mangle -P FORWARD DROP # %s", "iptables-legacy -t mangle -P FORWARD ACCEPT # %s"},
		{"iptables-legacy -I FORWARD -d %s -j DROP", "iptables-legacy -D FORWARD -d %s -j DROP"},
	} {
		waitUnseen()
		node.Sh(change[0], p.server.IP(lab.IPv4))
		c.waitSilence()
		node.Sh(change[1], p.server.IP(lab.IPv4))
	}
}
