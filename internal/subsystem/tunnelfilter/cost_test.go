package tunnelfilter

import (
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/journal"
	"twill/internal/lab/nfttest"
	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/internal/model"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

// BenchmarkTunnelPacket measures what the guard adds to a packet from one of
// 5,000 peers. Rounds with and without it take turns, and both are tracked.
func BenchmarkTunnelPacket(b *testing.B) {
	ns, conn := nfttest.Isolate(b)
	ns.Sh("ip addr add 192.168.0.1/32 dev lo; ip addr add 192.168.0.2/32 dev lo")
	p := plan{mode: model.Enforce, node: exampleNode}
	p.node.Underlay[subnet.IPv4].Interface = "lo"
	for n := range 5000 {
		p.peers = append(p.peers, netip.AddrFrom4([4]byte{192, 168, byte(n >> 8), byte(n)}))
	}
	node := &net.UDPAddr{IP: net.ParseIP("192.168.0.1"), Port: int(vxlan.Port)}
	server, err := net.ListenUDP("udp", node)
	if err != nil {
		b.Fatal(err)
	}
	defer server.Close()
	client, err := net.DialUDP("udp", &net.UDPAddr{IP: net.ParseIP("192.168.0.2")}, node)
	if err != nil {
		b.Fatal(err)
	}
	defer client.Close()

	tracked := func(b firewall.Builder) {
		b.Append("tracked", nft.NAT(nft.Postrouting, priority.Masquerade), nft.Rule{nft.Mark.Has(1), nft.Masquerade(false)})
	}
	const packets = 2000
	table, packet := conn.Table(firewall.ID(), journal.New(slog.New(slog.DiscardHandler))), make([]byte, 64)
	round := func(tunnels ...model.Tunnel) float64 {
		p.tunnels = tunnels
		table.Replace(firewall.Build(p.describe, tracked))
		if err := table.Commit(); err != nil {
			b.Fatal(err)
		}
		began := threadTime(b)
		for range packets {
			if _, err := client.Write(packet); err != nil {
				b.Fatal(err)
			}
			if _, err := server.Read(packet); err != nil {
				b.Fatal(err)
			}
		}
		return float64(threadTime(b)-began) / packets
	}
	var bare, guarded []float64
	for b.Loop() {
		bare, guarded = append(bare, round()), append(guarded, round(vxlan))
	}
	slices.Sort(bare)
	slices.Sort(guarded)
	b.ReportMetric(bare[len(bare)/2], "ns/packet-bare")
	b.ReportMetric(guarded[len(guarded)/2], "ns/packet-guarded")
}

// threadTime returns the nanoseconds of CPU that this thread has used. On the
// loopback device, they include all that the kernel does to its packets.
func threadTime(b *testing.B) int64 {
	var used unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used); err != nil {
		b.Fatal(err)
	}
	return used.Nano()
}
