package udp

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"twill/internal/job"
	"twill/internal/lab/sandbox"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func mustListen(t *testing.T, local string) *socket {
	t.Helper()
	s, err := listen(netip.MustParseAddrPort(local))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.conn.Close() })
	if err := s.conn.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	return s
}

func TestEachPacketArrivesAsOneDatagram(t *testing.T) {
	for _, c := range []struct {
		name, local      string
		count, size, mtu int
	}{
		{"one", "127.0.0.1:0", 1, 100, 1500},
		{"more than one send holds", "127.0.0.1:0", 50, 1472, 1500},
		{"more than one send counts", "[::1]:0", 128, 100, 1500},
		{"too large to segment", "127.0.0.1:0", 3, 1472, 1300},
	} {
		t.Run(c.name, func(t *testing.T) {
			sandbox.Isolate(t).Sh("ip link set lo mtu %d", c.mtu)
			sender, receiver := mustListen(t, c.local), mustListen(t, c.local)
			var sent, received [][]byte
			for i := range c.count {
				sent = append(sent, bytes.Repeat([]byte{byte(i)}, c.size))
			}
			sent[c.count-1] = sent[c.count-1][:c.size/2]
			remote, _ := receiver.conn.LocalAddr().(*net.UDPAddr)
			sender.send(sent, remote.AddrPort())
			for len(received) < len(sent) {
				if err := receiver.receive(func(packet []byte) { received = append(received, bytes.Clone(packet)) }); err != nil {
					t.Fatal(err)
				}
			}
			// Datagrams may overtake each other.
			if slices.SortFunc(received, bytes.Compare); !slices.EqualFunc(sent, received, bytes.Equal) {
				t.Error("the packets arrived changed")
			}
		})
	}
}

func TestPacketsFollowASubnetsOwner(t *testing.T) {
	sandbox.Isolate(t)
	u, _ := New(subnet.ReadKeys("Backend", nil)).(*udp)
	ended, cancel := context.WithCancel(t.Context())
	cancel() // No proxy is needed.
	_, _ = u.Start(subsystem.Env{Jobs: job.NewRunner(ended, func() {})})
	owner := func(address, data string) *model.Peer {
		endpoint := subnet.Endpoint{Subnet: netip.MustParsePrefix("10.244.2.0/24"), PublicIP: netip.MustParseAddr(address), Data: data}
		return &model.Peer{Lease: &subnet.Lease{Endpoints: [2]subnet.Endpoint{endpoint}}}
	}
	flannel, twill := owner("192.0.2.2", "null"), owner("192.0.2.3", `{"Port":7890}`)
	pass := model.Pass{Host: &kernel.Host{}, Node: model.Node{
		Networks: subnet.Networks{netip.MustParsePrefix("10.244.0.0/16")},
		Underlay: [2]model.Underlay{{Address: netip.MustParseAddr("127.0.0.1")}},
	}}
	packet := []byte{0: 0x45, 16: 10, 244, 2, 7}
	for _, step := range []struct {
		changes []model.PeerChange
		want    string
	}{
		{[]model.PeerChange{{New: flannel}}, "192.0.2.2:8285"},
		{[]model.PeerChange{{New: twill}, {Old: flannel}}, "192.0.2.3:7890"},
		{[]model.PeerChange{{Old: twill}}, netip.AddrPort{}.String()},
	} {
		pass.Changed = step.changes
		if err := u.Sync(&pass); !errors.Is(err, errStarting) {
			t.Fatal(err)
		}
		if _, remote := u.peers.nextRun([][]byte{packet}); remote.String() != step.want {
			t.Errorf("the packet goes to %s, want %s", remote, step.want)
		}
	}
}

// The kernel cuts a run at multiples of its first packet's size, and sends it all one way.
func TestRunsKeepPacketsWholeAndApart(t *testing.T) {
	var peers peerTable
	remotes := []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:1"), netip.MustParseAddrPort("192.0.2.2:1"), {}}
	peers.remotes.Insert(netip.MustParsePrefix("10.244.0.0/24"), remotes[0])
	peers.remotes.Insert(netip.MustParsePrefix("10.244.1.0/24"), remotes[1])
	anyPacket := rapid.Custom(func(t *rapid.T) []byte {
		header := []byte{0: 0x45, 16: 10, 244, rapid.ByteMax(2).Draw(t, "subnet"), 7}
		return append(header, make([]byte, rapid.IntRange(0, 2).Draw(t, "payload"))...)
	})
	rapid.Check(t, func(t *rapid.T) {
		packets := rapid.SliceOfN(anyPacket, 1, 8).Draw(t, "packets")
		length, remote := peers.nextRun(packets)
		run := packets[:length]
		if cut := slices.Collect(slices.Chunk(slices.Concat(run...), len(run[0]))); !slices.EqualFunc(run, cut, bytes.Equal) {
			t.Fatalf("a run of %d is cut into other packets", length)
		}
		if slices.ContainsFunc(run, func(packet []byte) bool { return remotes[packet[18]] != remote }) {
			t.Fatalf("not all of a run of %d is for %s", length, remote)
		}
	})
}
