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

			var fast []map[string][]string
			for _, conn := range conns {
				warmUp := chatOn(t, conn)
				warmUp.waitFast(p.nodes...)
				warmUp.wantNoLoss()
				before := flowsOf(t, p.nodes[1], conn.LocalAddr())
				fast = append(fast, p.play(conn))
				after := flowsOf(t, p.nodes[1], conn.LocalAddr())
				if carried := after[0].Packets + after[1].Packets - before[0].Packets - before[1].Packets; carried < uint64(len(script)*repeats) {
					t.Errorf("only %d packets took the fast path", carried)
				}
			}
			p.restartWith("--fast-path=off")
			for i, conn := range conns {
				if diff := cmp.Diff(p.play(conn), fast[i]); diff != "" {
					t.Errorf("to %s (-slow +fast):\n%s", conn.RemoteAddr(), diff)
				}
			}
			for _, h := range []*lab.Host{p.client.Host, p.server.Host, p.nodes[0].Host, p.nodes[1].Host} {
				for line := range strings.Lines(h.Run("nstat", "-as", "*CsumErrors")) {
					if !strings.HasPrefix(line, "#") {
						t.Errorf("%s counts %s", h, line)
					}
				}
			}
			p.wantNothingInvalid()
		})
	}
}

// Turning the VXLAN device's offload off is the usual cure for a NIC that gets
// checksums wrong inside a tunnel.
func TestATunnelWithoutOffloadWrapsItsOwnPackets(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Families: lab.DualStack})
	node := p.nodes[0]
	for family, device := range map[lab.Family]string{lab.IPv4: "flannel.1", lab.IPv6: "flannel-v6.1"} {
		c := startChat(t, p.client, "udp", p.server.Echo(family))
		c.waitFast(node)
		disableOffload(node.Host, device)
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

func TestCongestionMarksOnTheTunnelReachThePod(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Options{Families: lab.DualStack, Etcd: true})
	p := pairOf(t, c, c.AddNode(), c.AddNode(lab.NodeOptions{Segment: c.AddSegment()}))
	c.Outside.Sh("for tool in iptables ip6tables; do $tool -t mangle -A FORWARD -m tos --tos 2/3 -j TOS --set-tos 3/3; done")
	p.server.Sh(`nft -f - <<END
table inet test {
	chain in {
		type filter hook input priority 0
		udp length 72 ip ecn != ce drop
		udp length 72 ip6 ecn != ce drop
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
	}
}

// A line of the script is sent several times: the first teaches the fast path.
type line struct{ size, tos, ttl int }

const repeats = 6

var script = []line{
	{0, 0, 64}, {1, 0, 64}, {2, 0, 64}, {333, 0, 64}, {1382, 0, 64},
	{4000, 0, 64},                                                              // In fragments.
	{100, 1, 64}, {100, 2, 64}, {100, 3, 64}, {100, 0xb8, 64}, {100, 0xba, 64}, // ECN and DSCP.
	{100, 0, 255}, {100, 0, 3}, {100, 0, 2}, {100, 0, 1}, // The last two expire on the way.
}

// play sends the script, and returns the frames that arrived at each place.
func (p *pair) play(conn net.Conn) map[string][]string {
	captures := map[string]func() []string{
		"server's node": capture(p.t, p.nodes[1].Host), "server": capture(p.t, p.server.Host),
		"client's node": capture(p.t, p.nodes[0].Host), "client": capture(p.t, p.client.Host),
	}
	for i, l := range script {
		setHeader(p.t, conn, l.tos, l.ttl)
		for range repeats {
			message := bytes.Repeat([]byte{byte(i + 'a')}, l.size)
			_, err := conn.Write(message)
			must(p.t, err)
			if l.ttl > 2 && !bytes.Equal(receive(p.t, conn), message) {
				p.t.Errorf("a wrong echo for %+v", l)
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

// capture collects the UDP frames that eth0 receives, until its result is called.
func capture(t *testing.T, h *lab.Host) (finish func() []string) {
	link, err := h.Netlink().LinkByName("eth0")
	must(t, err)
	var socket int
	h.Must(func() (err error) {
		socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	must(t, unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
	must(t, unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1))
	all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	must(t, unix.Bind(socket, &unix.SockaddrLinklayer{Ifindex: link.Attrs().Index, Protocol: all}))

	return func() (frames []string) {
		defer unix.Close(socket)
		for buffer := make([]byte, 1<<16); ; {
			n, err := unix.Read(socket, buffer)
			if err != nil {
				slices.Sort(frames)
				return frames
			}
			if frame := buffer[:n]; normalize(t, frame) {
				frames = append(frames, fmt.Sprintf("%x", frame))
			}
		}
	}
}

// normalize verifies the checksums of a frame that holds a whole datagram, and
// blanks what differs from run to run. It returns false for other frames.
func normalize(t *testing.T, frame []byte) bool {
	const ethernetLen, udpLen, vxlanLen, vxlanPort = 14, 8, 8, 8472
	ip := frame[ethernetLen:]
	var addresses, udp []byte
	switch etherType := binary.BigEndian.Uint16(frame[12:]); {
	case etherType == unix.ETH_P_IP && ip[9] == unix.IPPROTO_UDP && binary.BigEndian.Uint16(ip[6:])&0x3fff == 0:
		if onesSum(ip[:20]) != 0xffff {
			t.Errorf("a bad IP checksum in %x", frame)
		}
		addresses, udp = ip[12:20], ip[20:]
		defer func() { clear(ip[4:6]); clear(ip[10:12]) }() // The ID, and so the checksum.
	case etherType == unix.ETH_P_IPV6 && ip[6] == unix.IPPROTO_UDP:
		addresses, udp = ip[8:40], ip[40:]
	default:
		return false
	}

	tunnel := binary.BigEndian.Uint16(udp[2:]) == vxlanPort
	sound := onesSum(addresses, []byte{0, unix.IPPROTO_UDP}, udp[4:6], udp) == 0xffff
	if tunnel && len(addresses) == 8 { // IPv4 lets a tunnel leave it out.
		sound = sound || udp[6]|udp[7] == 0
		clear(udp[6:8])
	}
	if tunnel && !normalize(t, udp[udpLen+vxlanLen:]) {
		return false
	}
	if !sound {
		t.Errorf("a bad UDP checksum in %.200x", frame)
	}
	return true
}

func onesSum(parts ...[]byte) (sum uint32) {
	for i, b := range slices.Concat(parts...) {
		sum += uint32(b) << (8 * (1 - i%2))
		sum = sum&0xffff + sum>>16
	}
	return sum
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
