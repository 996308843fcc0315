package fastpath_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/safchain/ethtool"
	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/subnet"
)

// The same datagrams go through a Service with the fast path on and with it off.
// What the wire carries and what the pod gets must be the same, byte for byte.
func TestBothPathsDeliverTheSameFrames(t *testing.T) {
	t.Parallel()
	for _, variant := range []struct {
		backend string
		// podOffload leaves checksums and segmenting to the node's NIC.
		podOffload bool
	}{{"vxlan", false}, {"vxlan", true}, {"host-gw", false}} {
		t.Run(fmt.Sprintf("%s,podOffload=%t", variant.backend, variant.podOffload), func(t *testing.T) {
			t.Parallel()
			p := newPair(t, lab.Options{Families: lab.DualStack, Backend: variant.backend})
			for _, pod := range []*lab.Pod{p.client, p.server} {
				disableOffload(pod.Node.Host, "eth0")
				if !variant.podOffload {
					disableOffload(pod.Host, "eth0")
				}
			}
			var conns []net.Conn
			for _, family := range lab.DualStack {
				service := p.service(p.server.Echo(family))
				conns = append(conns, dial(t, p.client.Host, "udp", service))
				bulk := startChat(t, p.client, "tcp", service)
				bulk.waitFast(p.nodes...)
				bulk.size.Store(60_000)
				bulk.waitEchoes(20)
				bulk.wantNoLoss()
			}

			const repeats = 6
			var fast []map[string][]string
			for _, conn := range conns {
				warmUp := chatOn(t, conn)
				warmUp.waitFast(p.nodes...)
				warmUp.wantNoLoss()
				var frames map[string][]string
				lab.Eventually(t, func() error {
					before := flowsOf(t, p.nodes[1], conn.LocalAddr())
					frames = p.play(conn, repeats)
					after := flowsOf(t, p.nodes[1], conn.LocalAddr())
					if carried := after[0].Packets + after[1].Packets - before[0].Packets - before[1].Packets; carried < uint64(len(script)*repeats) {
						return fmt.Errorf("only %d packets took the fast path", carried)
					}
					return nil
				})
				fast = append(fast, frames)
			}
			p.restartWith("--fast-path=off")
			for i, conn := range conns {
				if diff := cmp.Diff(p.play(conn, repeats), fast[i]); diff != "" {
					t.Errorf("to %s (-slow +fast):\n%s", conn.RemoteAddr(), diff)
				}
			}
			p.wantNoBadChecksums()
			p.wantNothingInvalid()
		})
	}
}

func (p *pair) wantNoBadChecksums() {
	p.t.Helper()
	for _, h := range []*lab.Host{p.client.Host, p.server.Host, p.nodes[0].Host, p.nodes[1].Host} {
		for line := range strings.Lines(h.Run("nstat", "-as", "*CsumErrors")) {
			if !strings.HasPrefix(line, "#") {
				p.t.Errorf("%s counts %s", h, line)
			}
		}
	}
}

// Turning the VXLAN device's offload off is the usual cure for a NIC that gets
// checksums wrong inside a tunnel. A queue on it is a limit that must hold.
func TestATunnelWithoutOffloadOrWithAQueueWrapsItsOwnPackets(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Families: lab.DualStack})
	node := p.nodes[0]
	for family, device := range tunnels {
		c := startChat(t, p.client, "udp", p.server.Echo(family))
		c.waitFast(node)
		if family == lab.IPv4 {
			disableOffload(node.Host, device)
		} else {
			c.wantNoLoss() // A device drops what it sends while its queue is replaced.
			node.Sh("tc qdisc add dev %s root tbf rate 100mbit burst 64k latency 1s", device)
			c = chatOn(t, c.Conn)
		}
		lab.Eventually(t, func() error {
			before := linkOf(t, node, device).Statistics.TxPackets
			c.waitEchoes(20)
			if wrapped := linkOf(t, node, device).Statistics.TxPackets - before; wrapped < 18 {
				return fmt.Errorf("%s wrapped %d of 20 packets", device, wrapped)
			}
			return nil
		})
		c.waitFast(node)
		c.wantNoLoss()
	}
}

// A receiver merges the segments of a connection only if the tunnel's IDs count up.
func TestTheTunnelsIDsCountUpWithinAConnection(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	client, server := p.connect()
	lab.Eventually(t, func() error {
		const id = ethernetLen + 4
		finish := capture(t, p.nodes[1].Host, "eth0", func(frame []byte) []byte {
			if inner := tcpFrame(frame); inner != nil {
				return binary.BigEndian.AppendUint16(nil, binary.BigEndian.Uint16(frame[id:])-binary.BigEndian.Uint16(inner[id:]))
			}
			return nil
		})
		exchangeOften(t, client, server, 64, 200)
		// Now and then a packet goes through the device, and has the kernel's ID.
		if offsets := finish(); len(slices.Compact(slices.Clone(offsets))) > len(offsets)/2 {
			return fmt.Errorf("the outer IDs differ from the inner ones by %s", offsets)
		}
		return nil
	})
}

func TestCongestionMarksOnTheTunnelReachThePod(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Options{Families: lab.DualStack, Etcd: true})
	p := pairOf(t, c, c.AddNode(), c.AddNode(lab.NodeOptions{Segment: c.AddSegment()}))
	c.Outside.Sh("for tool in iptables ip6tables; do $tool -t mangle -A FORWARD -m tos --tos 2/3 -j TOS --set-tos 3/3; done")
	p.server.Sh(`nft -f - <<END
table inet test {
	counter unmarked {}
	chain in {
		type filter hook input priority 0
		udp length 72 ip ecn != ce drop
		udp length 72 ip6 ecn != ce drop
		meta l4proto tcp ip ecn ect0 counter name unmarked
		meta l4proto tcp ip6 ecn ect0 counter name unmarked
	}
}
END`)
	// As DCTCP does, which lets even a SYN be marked.
	p.client.Sh(`nft -f - <<END
table inet test {
	chain out {
		type filter hook output priority 0
		meta l4proto tcp ip ecn set ect0
		meta l4proto tcp ip6 ecn set ect0
	}
}
END`)
	for _, family := range lab.DualStack {
		const ect0 = 2
		conn := dial(t, p.client.Host, "udp", p.server.Echo(family))
		setHeader(t, conn, ect0, 64)
		marked := chatOn(t, conn)
		marked.waitFast(p.nodes...)
		marked.waitEchoes(20)
		marked.wantNoLoss()
		p.connectOften(family)
	}
	if unmarked := counter(p.server.Host, "unmarked"); unmarked > 0 {
		t.Errorf("%d segments of short connections lost their mark", unmarked)
	}
}

// A line of the script is sent several times: the fast path learns from the first.
type line struct{ size, tos, ttl int }

var script = []line{
	{0, 0, 64}, {1, 0, 64}, {2, 0, 64}, {333, 0, 64}, {1382, 0, 64},
	{4000, 0, 64},                                                              // In fragments.
	{100, 1, 64}, {100, 2, 64}, {100, 3, 64}, {100, 0xb8, 64}, {100, 0xba, 64}, // ECN and DSCP.
	{100, 0, 255}, {100, 0, 3}, {100, 0, 2}, {100, 0, 1}, // The last two expire on the way.
}

// play sends the script, and returns the frames that arrived at each place.
func (p *pair) play(conn net.Conn, repeats int) map[string][]string {
	datagrams := func(h *lab.Host) func() []string {
		return capture(p.t, h, "eth0", func(frame []byte) []byte {
			if !normalize(p.t, frame) {
				return nil
			}
			return frame
		})
	}
	captures := map[string]func() []string{
		"server's node": datagrams(p.nodes[1].Host), "server": datagrams(p.server.Host),
		"client's node": datagrams(p.nodes[0].Host), "client": datagrams(p.client.Host),
	}
	for i, l := range script {
		setHeader(p.t, conn, l.tos, l.ttl)
		// In bursts that fit a socket's buffer.
		for messages := range slices.Chunk(slices.Repeat([][]byte{bytes.Repeat([]byte{byte(i + 'a')}, l.size)}, repeats), 15) {
			for _, message := range messages {
				_, err := conn.Write(message)
				must(p.t, err)
			}
			for _, message := range messages {
				if l.ttl > 2 && !bytes.Equal(receive(p.t, conn), message) {
					p.t.Errorf("a wrong echo for %+v", l)
				}
			}
		}
	}
	setHeader(p.t, conn, 0, 64)
	_, err := conn.Write([]byte("the end"))
	must(p.t, err)
	if echo := string(receive(p.t, conn)); echo != "the end" {
		p.t.Errorf("a datagram outlived its TTL: %q", echo)
	}

	frames := map[string][]string{}
	for place, finish := range captures {
		if frames[place] = finish(); len(frames[place]) < len(script) {
			p.t.Errorf("only %d frames at the %s", len(frames[place]), place)
		}
	}
	return frames
}

// disableOffload has software fill in the checksums, and cut the segments, of
// all that an interface sends. So the receiver has to verify them.
func disableOffload(h *lab.Host, name string) {
	h.Must(func() error {
		tool, err := ethtool.NewEthtool()
		if err != nil {
			return err
		}
		defer tool.Close()
		return tool.Change(name, map[string]bool{"tx-checksum-ip-generic": false})
	})
}

func setHeader(t *testing.T, conn net.Conn, tos, ttl int) {
	t.Helper()
	family := subnet.FamilyOf(netip.MustParseAddrPort(conn.LocalAddr().String()).Addr())
	level := [...]int{unix.SOL_IP, unix.SOL_IPV6}[family]
	setOption(t, conn, level, [...]int{unix.IP_TOS, unix.IPV6_TCLASS}[family], tos)
	setOption(t, conn, level, [...]int{unix.IP_TTL, unix.IPV6_UNICAST_HOPS}[family], ttl)
}

func setOption(t *testing.T, conn net.Conn, level, option, value int) {
	t.Helper()
	raw, err := conn.(syscall.Conn).SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, value) }))
	must(t, err)
}

func receive(t *testing.T, conn net.Conn) []byte {
	t.Helper()
	datagram := make([]byte, 1<<13)
	must(t, conn.SetReadDeadline(time.Now().Add(lab.Patience)))
	n, err := conn.Read(datagram)
	must(t, err)
	return datagram[:n]
}
