package fastpath

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

const (
	passed     = ^uint32(0) // TC_ACT_UNSPEC
	redirected = 7          // TC_ACT_REDIRECT
	loopback   = 1          // Where Program.Run says that a packet is.
)

// datagram returns a frame with right checksums.
func datagram(src, dst netip.AddrPort, ttl byte, payload string) []byte {
	sum := func(parts ...[]byte) uint16 {
		var total uint32
		for i, b := range slices.Concat(parts...) {
			total += uint32(b) << (8 * (1 - i%2))
			total = total&0xffff + total>>16
		}
		return ^uint16(total)
	}
	addresses := slices.Concat(src.Addr().AsSlice(), dst.Addr().AsSlice())
	udp, _ := binary.Append(nil, binary.BigEndian, [4]uint16{src.Port(), dst.Port(), uint16(8 + len(payload))})
	udp = append(udp, payload...)
	binary.BigEndian.PutUint16(udp[6:], sum(addresses, []byte{0, unix.IPPROTO_UDP}, udp[4:6], udp))
	ip := slices.Concat([]byte{0x45, 0, 0, byte(20 + len(udp)), 0, 1, 0, 0, ttl, unix.IPPROTO_UDP, 0, 0}, addresses)
	binary.BigEndian.PutUint16(ip[10:], sum(ip))
	return slices.Concat(make([]byte, 12), []byte{8, 0}, ip, udp)
}

func TestAnActionAppliesOnlyToPacketsLikeItsProbe(t *testing.T) {
	p, err := loadPrograms()
	if err != nil {
		t.Fatalf("%+v", err)
	}
	defer p.Close()
	client, service, server := netip.MustParseAddrPort("10.244.1.2:4000"), netip.MustParseAddrPort("10.96.0.10:53"), netip.MustParseAddrPort("10.244.2.2:5353")
	encode := func(src, dst netip.AddrPort) (t bpfTuple) {
		copy(t.Src.Bytes[:], src.Addr().AsSlice())
		copy(t.Dst.Bytes[:], dst.Addr().AsSlice())
		t.Port, t.Protocol = [2]uint16{swapOrder(src.Port()), swapOrder(dst.Port())}, unix.IPPROTO_UDP
		return t
	}
	if err := p.configure(layout{subnets: [2]netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")}}, func(int) bool { return false }); err != nil {
		t.Fatal(err)
	}
	flow := bpfFlow{Admitted: true}
	flow.Action.Expires, flow.Action.Epoch, flow.Action.MaxSize, flow.Action.Arrival.Ttl = uint64(uptime()+time.Hour), p.epoch, 40, 64
	flow.Action.Departure.Tuple, flow.Action.Departure.Ifindex, flow.Action.Departure.Envelope.Ttl = encode(client, server), loopback, 63
	if err := p.Flows.Put(bpfFlowKey{Tuple: encode(client, service), Ifindex: loopback}, flow); err != nil || p.OpenUntil.Set(flow.Action.Expires) != nil {
		t.Fatal(err)
	}
	want := func(name string, frame []byte, wantVerdict uint32, wantFrame []byte) {
		run := ebpf.RunOptions{Data: frame, DataOut: make([]byte, 256)}
		if verdict, err := p.FromPod.Run(&run); err != nil || verdict != wantVerdict || !bytes.Equal(run.DataOut, wantFrame) {
			t.Errorf("%s: got %d, %v and\n%x, want %d and\n%x", name, verdict, err, run.DataOut, wantVerdict, wantFrame)
		}
	}
	query := datagram(client, service, 64, "a query")
	want("a like packet", query, redirected, datagram(client, server, 63, "a query"))
	for name, frame := range map[string][]byte{
		"another TTL":       datagram(client, service, 63, "a query"),
		"another port":      datagram(netip.AddrPortFrom(client.Addr(), 4001), service, 64, "a query"),
		"a larger packet":   datagram(client, service, 64, "a rather longer query"),
		"a cut packet":      query[:len(query)-1],
		"a bad IP checksum": slices.Concat(query[:24], []byte{^query[24]}, query[25:]),
		"no UDP checksum":   slices.Concat(query[:40], []byte{0, 0}, query[42:]),
	} {
		want(name, frame, passed, frame)
	}
	p.relearn()
	want("after a change", query, passed, query)
}
