package tunnelfilter

import (
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/lab/nfttest"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

func TestRuleset(t *testing.T) {
	t.Parallel()
	p := plan{
		mode: model.Enforce,
		node: exampleNode, tunnels: []model.Tunnel{vxlan, vxlan}, peers: []netip.Addr{addr("192.168.0.2"), addr("fd00::2")},
	}
	const want = `set peers-ipv4 {
	type ipv4_addr
	elements = { 192.168.0.2 }
}
set pod-networks-ipv4 {
	type ipv4_addr; flags interval
	elements = { 10.244.0.0/16 }
}
set strangers-ipv4 {
	type ipv4_addr; flags dynamic,timeout; timeout 3600s; size 256; counter
}
set tunnel-sources-ipv4 {
	type ipv4_addr; flags interval
}
chain forward {
	type filter hook forward priority -10;
	meta l4proto udp th dport 8472 meta nfproto ipv4 jump forward-udp-8472-ipv4
}
chain forward-udp-8472-ipv4 {
	ip saddr @pod-networks-ipv4 ip saddr != @peers-ipv4 jump pod-udp-8472-ipv4
	iifname "cni0" jump pod-udp-8472-ipv4
	iifname "flannel.1" jump pod-udp-8472-ipv4
	@th,96,24 0x000001 ip daddr @peers-ipv4 ip saddr != @peers-ipv4 jump stranger-ipv4
	@th,96,24 0x000001 meta l4proto udp ct original proto-dst != 8472 jump pod-udp-8472-ipv4
}
chain input {
	type filter hook input priority 101;
	meta l4proto udp th dport 8472 meta nfproto ipv4 iifname "eth0" ip daddr 192.168.0.1 ip saddr @peers-ipv4 ct original proto-dst 8472 accept
	meta l4proto udp th dport 8472 meta nfproto ipv4 jump input-udp-8472-ipv4
}
chain input-udp-8472-ipv4 {
	ip saddr @pod-networks-ipv4 ip saddr != @peers-ipv4 counter name "pods-dropped" drop
	iifname "cni0" counter name "pods-dropped" drop
	iifname "flannel.1" counter name "pods-dropped" drop
	ip daddr @pod-networks-ipv4 ip daddr != @peers-ipv4 counter name "pods-dropped" drop
	@th,96,24 0x000001 ip saddr != @peers-ipv4 jump stranger-ipv4
	@th,96,24 0x000001 meta l4proto udp ct original proto-dst != 8472 counter name "pods-dropped" drop
}
chain pod-udp-8472-ipv4 {
	ip daddr @pod-networks-ipv4 ip daddr != @peers-ipv4 return
	ip daddr @peers-ipv4 counter name "pods-dropped" drop
	@th,96,24 0x000001 counter name "pods-dropped" drop
}
chain stranger-ipv4 {
	ip saddr @tunnel-sources-ipv4 return
	update @strangers-ipv4 { ip saddr }
	counter name "strangers-dropped" drop
}
chain tunnel-nat {
	type nat hook postrouting priority 90;
	meta l4proto udp th dport 8472 meta nfproto ipv4 ip daddr @peers-ipv4 ct status & dnat == 0 fib saddr type local snat ip to ip saddr
	meta l4proto udp th dport 8472 meta nfproto ipv4 ct status & dnat == 0 fib saddr type != local jump forward-udp-8472-ipv4
}
`
	if diff := cmp.Diff(want, firewall.Build(p.describe).String()); diff != "" {
		t.Errorf("ruleset (-want +got):\n%s", diff)
	}

	p.tunnels = nil
	if got := firewall.Build(p.describe).String(); got != "" {
		t.Errorf("with nothing to do, packets pass:\n%s", got)
	}
}

func TestOlderKernelTakesEveryRule(t *testing.T) {
	t.Parallel()
	if vm.Rerun(t, vm.Linux61) {
		return
	}
	_, conn := nfttest.Isolate(t)
	p := plan{
		mode: model.Enforce,
		node: exampleNode, peers: []netip.Addr{addr("192.168.0.2"), addr("fd00::2")},
		tunnels: []model.Tunnel{vxlan, {Family: subnet.IPv6, Protocol: unix.IPPROTO_UDP, Port: 51821, Authenticated: true}},
	}
	p.node.Networks = append(subnet.Networks{prefix("fd00:244::/48")}, p.node.Networks...)
	p.node.Subnets[subnet.IPv6] = prefix("fd00:244:0:1::/64")
	for _, run := range []string{"first start", "restart"} {
		table := conn.Table(firewall.ID(), journal.New(slog.New(slog.DiscardHandler)))
		table.Replace(firewall.Build(p.describe))
		if err := table.Commit(); err != nil {
			t.Fatalf("%s: %v", run, err)
		}
	}
}

func TestPeerAddressesFollowChanges(t *testing.T) {
	t.Parallel()
	pool := rapid.SampledFrom([]netip.Addr{{}, addr("192.168.0.2"), addr("192.168.0.3"), addr("fd00::2"), addr("10.244.2.1")})
	rapid.Check(t, func(t *rapid.T) {
		var addresses peerAddresses
		followed := map[netip.Addr]bool{}
		pass := &model.Pass{Node: exampleNode, Peers: map[model.PeerKey]*model.Peer{}}
		t.Repeat(map[string]func(*rapid.T){"pass": func(t *rapid.T) {
			pass.Replanned, pass.Changed = rapid.Bool().Draw(t, "replanned"), nil
			for _, name := range rapid.SliceOfDistinct(rapid.StringMatching("[abc]"), rapid.ID).Draw(t, "names") {
				change := model.PeerChange{PeerKey: model.PeerKey{Name: name}}
				change.Old = pass.Peers[change.PeerKey]
				if delete(pass.Peers, change.PeerKey); rapid.Bool().Draw(t, "stays") {
					lease := &subnet.Lease{Addresses: rapid.SliceOfN(pool, 0, 2).Draw(t, "addresses")}
					lease.Endpoints[subnet.IPv4] = subnet.Endpoint{Subnet: prefix("10.244.2.0/24"), PublicIP: pool.Draw(t, "public")}
					change.New = &model.Peer{Lease: lease}
					pass.Peers[change.PeerKey] = change.New
				}
				pass.Changed = append(pass.Changed, change)
			}
			added, removed := addresses.update(pass)
			for _, a := range slices.Concat(added, removed) {
				if followed[a] = !followed[a]; followed[a] != slices.Contains(added, a) {
					t.Fatalf("%s came or went twice", a)
				}
			}
			maps.DeleteFunc(followed, func(_ netip.Addr, in bool) bool { return !in })

			want := map[netip.Addr]bool{}
			for _, peer := range pass.Peers {
				for _, a := range append(slices.Clone(peer.Lease.Addresses), peer.Lease.Endpoints[subnet.IPv4].PublicIP) {
					want[a] = true
				}
			}
			delete(want, netip.Addr{})
			delete(want, addr("10.244.2.1"))
			if all := slices.Collect(addresses.all()); !maps.Equal(followed, want) || len(all) != len(want) {
				t.Fatalf("followed %v, all %v, want %v", followed, all, want)
			}
		}})
	})
}

// An agent is as much of one as the filter needs.
type agent []subsystem.Subsystem

// start makes a filter as a new agent would, and hands it a first pass.
func start(t *testing.T, conn *nft.Conn, tunnel model.Tunnel, listed bool, leases ...subnet.Lease) (agent, *model.Pass) {
	t.Helper()
	table := new(firewall.Table)
	f := agent{New(table), table}
	for _, s := range f {
		if _, err := s.Start(subsystem.Env{Nftables: conn, Journal: journal.New(slog.New(slog.DiscardHandler)), Jobs: job.NewRunner(t.Context(), func() {})}); err != nil {
			t.Fatal(err)
		}
	}
	pass := &model.Pass{
		Config: &subnet.Config{}, Node: exampleNode, Plan: model.NodePlan{Tunnels: []model.Tunnel{tunnel}},
		Replanned: true, Listed: listed, Peers: map[model.PeerKey]*model.Peer{},
	}
	for _, lease := range leases {
		pass.Peers[model.PeerKey{Name: lease.Name}] = &model.Peer{Lease: &lease}
	}
	syncTable(t, f, pass)
	return f, pass
}

func syncTable(t *testing.T, f agent, pass *model.Pass) {
	t.Helper()
	for _, s := range f {
		if err := s.Sync(pass); err != nil {
			t.Fatal(err)
		}
	}
	pass.Replanned, pass.Changed = false, nil
}

// passes reports whether a packet of an IP protocol gets from an address to the
// node. A raw socket hears it just where a tunnel device would.
func passes(t *testing.T, ns *sandbox.Namespace, conn *nft.Conn, protocol uint8, from string) bool {
	t.Helper()
	ns.Sh("ip addr replace 192.168.0.1/32 dev lo; ip addr replace %s/32 dev lo", from)
	network, node := fmt.Sprintf("ip4:%d", protocol), &net.IPAddr{IP: net.ParseIP("192.168.0.1")}
	server, err := net.ListenIP(network, node)
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	client, err := net.DialIP(network, &net.IPAddr{IP: net.ParseIP(from)}, node)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	dropped := func() uint64 {
		drops, err := ReadDrops(conn)
		if err != nil {
			t.Fatal(err)
		}
		return drops.Strangers.Packets + drops.Pods.Packets
	}
	before := dropped()
	// As UDP, it goes to port 8285, and as VXLAN it has VNI 2.
	if _, err := client.Write([]byte{0, 1, 0x20, 0x5d, 0, 16, 0, 0, 8, 0, 0, 0, 0, 0, 2, 0}); err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		counted := dropped() > before
		_ = server.SetReadDeadline(time.Now().Add(20 * time.Millisecond))
		if _, _, err := server.ReadFrom(make([]byte, 100)); err == nil || counted {
			return err == nil
		}
	}
	t.Fatal("the packet neither arrived nor was counted")
	return false
}

func TestEveryKindOfTunnelIsFiltered(t *testing.T) {
	t.Parallel()
	for name, tunnel := range map[string]model.Tunnel{
		"IPIP":          {Protocol: unix.IPPROTO_IPIP},
		"GRE":           {Protocol: unix.IPPROTO_GRE},
		"UDP":           {Protocol: unix.IPPROTO_UDP, Port: 8285},
		"authenticated": {Protocol: unix.IPPROTO_UDP, Port: 8285, Authenticated: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ns, conn := nfttest.Isolate(t)
			start(t, conn, tunnel, true, examplePeer)
			for from, want := range map[string]bool{"192.168.0.2": true, "192.168.0.9": tunnel.Authenticated, "10.244.1.7": false} {
				if got := passes(t, ns, conn, tunnel.Protocol, from); got != want {
					t.Errorf("from %s: passes = %t, want %t", from, got, want)
				}
			}
		})
	}
}

func TestEachVNIOnAPortIsFiltered(t *testing.T) {
	t.Parallel()
	ns, conn := nfttest.Isolate(t)
	tunnel := model.Tunnel{Protocol: unix.IPPROTO_UDP, Port: 8285, VXLAN: true, VNI: 1}
	f, pass := start(t, conn, tunnel, true, examplePeer)
	if !passes(t, ns, conn, tunnel.Protocol, "192.168.0.9") {
		t.Error("another program's VNI is filtered")
	}
	tunnel.VNI = 2
	pass.Plan.Tunnels, pass.Replanned = append(pass.Plan.Tunnels, tunnel), true
	syncTable(t, f, pass)
	if passes(t, ns, conn, tunnel.Protocol, "192.168.0.9") || !passes(t, ns, conn, tunnel.Protocol, "192.168.0.2") {
		t.Error("the second VNI is not filtered as the first is")
	}
}

func TestSourcesNeverShrinkBeforeTheFirstList(t *testing.T) {
	t.Parallel()
	ns, conn := nfttest.Isolate(t)
	tunnel := model.Tunnel{Protocol: unix.IPPROTO_GRE, Device: "tunnel"}
	want := func(when string, peer, stranger bool) {
		t.Helper()
		if gotPeer, gotStranger := passes(t, ns, conn, tunnel.Protocol, "192.168.0.2"), passes(t, ns, conn, tunnel.Protocol, "192.168.0.9"); gotPeer != peer || gotStranger != stranger {
			t.Errorf("%s: the peer passes = %t and the stranger %t, want %t and %t", when, gotPeer, gotStranger, peer, stranger)
		}
	}

	start(t, conn, tunnel, false)
	want("after a reboot", false, false)

	ns.Sh("nft flush ruleset; ip link add tunnel type bridge")
	start(t, conn, tunnel, false)
	want("on a running tunnel whose peers are unknown", true, true)

	start(t, conn, tunnel, true, examplePeer)
	want("with the list", true, false)

	f, pass := start(t, conn, tunnel, false)
	want("after a restart without the list", true, false)

	pass.Listed = true
	syncTable(t, f, pass)
	want("once the peer is known to be gone", false, false)
}
