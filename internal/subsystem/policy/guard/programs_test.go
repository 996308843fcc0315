package guard

import (
	"math"
	"net/netip"
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"twill/internal/lab/sandbox"
	"twill/internal/subsystem/policy/ruleset"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// skb is the start of struct __sk_buff.
type skb struct {
	_, _, Mark     uint32
	_              [5]uint32
	Priority       uint32
	IngressIfindex uint32
	_              [38]uint32
}

func frame(to string, protocol byte, payload ...byte) []byte {
	addr, macs := netip.MustParseAddr(to), []byte{2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2}
	payload = append(payload, make([]byte, 20)...)
	if addr.Is4() {
		return slices.Concat(macs, []byte{8, 0, 0x45, 0, 0, 60, 0, 0, 0, 0, 64, protocol, 0, 0, 10, 244, 1, 5}, addr.AsSlice(), payload)
	}
	return slices.Concat(macs, []byte{0x86, 0xdd, 0x60, 0, 0, 0, 0, 40, protocol, 255}, make([]byte, 16), addr.AsSlice(), payload)
}

func TestPrograms(t *testing.T) {
	p, err := loadPrograms([2]netip.Prefix{netip.MustParsePrefix("10.244.1.0/24"), netip.MustParsePrefix("fd00:1::/64")})
	if err != nil {
		t.Fatal(err)
	}
	defer p.close()
	tcp := func(to string, flags byte) []byte {
		return frame(to, unix.IPPROTO_TCP, append(make([]byte, 13), flags)...)
	}
	const syn, ack, others = 0x02, 0x10, 0x4000
	const isolated, unchecked = ruleset.IsolatedMark, ruleset.IsolatedMark | ruleset.UncheckedMark
	const leaving, arriving, old, admitted = uint32(ruleset.FirstVersion + 2), uint32(ruleset.FirstVersion + 3), uint32(ruleset.FirstVersion + 1), math.MaxUint32
	if err := p.oldest.Set(leaving); err != nil {
		t.Fatal(err)
	}
	udp, solicitation := frame("10.244.1.1", unix.IPPROTO_UDP), frame("ff02::1", unix.IPPROTO_ICMPV6, 135)
	arp := slices.Concat(udp[:12], []byte{8, 6}, make([]byte, 28))
	forwarded := func(mark, stamp uint32) skb { return skb{Mark: mark, Priority: stamp, IngressIfindex: 1} }

	for name, test := range map[string]struct {
		program *ebpf.Program
		frame   []byte
		in      skb
		dropped bool
		mark    uint32
		stamp   uint32
	}{
		"sent":                     {program: p.FromIsolated, frame: udp, in: skb{Mark: others}, mark: others | unchecked},
		"a connection to the node": {program: p.FromIsolated, frame: tcp("10.244.1.1", syn), mark: unchecked},
		"an answer to the node":    {program: p.FromIsolated, frame: tcp("10.244.1.1", syn|ack)},
		"the same over IPv6":       {program: p.FromIsolated, frame: tcp("fd00:1::1", ack)},
		"an answer to another":     {program: p.FromIsolated, frame: tcp("10.244.1.2", ack), mark: unchecked},
		"that over IPv6":           {program: p.FromIsolated, frame: tcp("fd00:1::2", ack), mark: unchecked},
		"ARP":                      {program: p.FromIsolated, frame: arp},
		"an echo request":          {program: p.FromIsolated, frame: frame("fd00:1::1", unix.IPPROTO_ICMPV6, 128), mark: unchecked},
		"around the bridge":        {program: p.FromIsolated, frame: append([]byte{1, 0x80, 0xc2, 0, 0, 0x0e}, udp[6:]...), dropped: true},

		"no stamp":               {program: p.ToIsolated, frame: udp, in: forwarded(0, 0), dropped: true},
		"passed":                 {program: p.ToIsolated, frame: udp, in: forwarded(isolated, arriving), stamp: admitted},
		"passed by old rules":    {program: p.ToIsolated, frame: udp, in: forwarded(0, old), dropped: true},
		"passed but unchecked":   {program: p.ToIsolated, frame: udp, in: forwarded(unchecked, arriving), dropped: true},
		"checked but not passed": {program: p.ToIsolated, frame: udp, in: forwarded(isolated, leaving), dropped: true},
		"from the fast path":     {program: p.ToIsolated, frame: udp, in: forwarded(0, admitted), stamp: admitted},
		"the node's own":         {program: p.ToIsolated, frame: udp},
		"neighbour discovery":    {program: p.ToIsolated, frame: solicitation, in: forwarded(0, 0)},

		"from an open pod":     {program: p.ToOther, frame: udp, in: forwarded(others, 6), mark: others, stamp: 6},
		"checked":              {program: p.ToOther, frame: udp, in: forwarded(others|isolated, leaving), mark: others},
		"checked by old rules": {program: p.ToOther, frame: udp, in: forwarded(isolated, old), dropped: true},
		"unchecked":            {program: p.ToOther, frame: udp, in: forwarded(unchecked, arriving), dropped: true},
	} {
		var out skb
		verdict, err := test.program.Run(&ebpf.RunOptions{Data: test.frame, Context: test.in, ContextOut: &out})
		const shot = 2
		if dropped := verdict == shot; err != nil || dropped != test.dropped || !dropped && (int32(verdict) != -1 || out.Mark != test.mark || out.Priority != test.stamp) {
			t.Errorf("%s: verdict %d, mark %#x, priority %#x, error %v", name, int32(verdict), out.Mark, out.Priority, err)
		}
	}
}
