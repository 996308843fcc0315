package fastpath

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

const (
	passed     = ^uint32(0) // TC_ACT_UNSPEC
	redirected = 7          // TC_ACT_REDIRECT
	loopback   = 1          // Where Program.Run says that a packet is.
	probeTag   = 0xa000
)

// datagram returns a frame with right checksums.
func datagram(src, dst netip.AddrPort, ttl byte, payload []byte) []byte {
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
	binary.BigEndian.PutUint16(udp[6:], cmp.Or(sum(addresses, []byte{0, unix.IPPROTO_UDP}, udp[4:6], udp), 0xffff))
	ip := slices.Concat([]byte{0x45, 0, 0, 0, 0, 1, 0, 0, ttl, unix.IPPROTO_UDP, 0, 0}, addresses)
	binary.BigEndian.PutUint16(ip[2:], uint16(len(ip)+len(udp)))
	binary.BigEndian.PutUint16(ip[10:], sum(ip))
	return slices.Concat(make([]byte, 12), []byte{8, 0}, ip, udp)
}

var client, service, server = netip.MustParseAddrPort("10.244.1.2:4000"), netip.MustParseAddrPort("10.96.0.10:53"), netip.MustParseAddrPort("10.244.2.2:5353")

func encode(src, dst netip.AddrPort) (t bpfTuple) {
	copy(t.Src.Bytes[:], src.Addr().AsSlice())
	copy(t.Dst.Bytes[:], dst.Addr().AsSlice())
	t.Port, t.Protocol = [2]uint16{swapOrder(src.Port()), swapOrder(dst.Port())}, unix.IPPROTO_UDP
	return t
}

// A bench runs the programs with one admitted flow, from client through service to server.
type bench struct {
	*programs
	t   *testing.T
	key bpfFlowKey
}

func newBench(t *testing.T) bench {
	b := bench{load(t), t, bpfFlowKey{Tuple: encode(client, service), Ifindex: loopback}}
	b.must(b.configure(layout{underlays: [2]int{loopback}, networks: [2]netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")}}, func(int) bool { return false }))
	b.must(b.Flows.Put(b.key, bpfFlow{To: encode(client, server), ReplyIfindex: loopback, Watched: true}))
	setTime(b.FlowsUntil, uptime()+time.Hour)
	time.Sleep(clockStep) // Until probes are later than the configuration.
	return b
}

func (b bench) must(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

func (b bench) run(program *ebpf.Program, frame []byte) (verdict uint32, result []byte) {
	run := ebpf.RunOptions{Data: frame, DataOut: make([]byte, 2048)}
	verdict, err := program.Run(&run)
	b.must(err)
	return verdict, run.DataOut
}

// teach stands in for the slow path, for the first probe.
func (b bench) teach(payload []byte) {
	b.run(b.TwillIngress, datagram(client, service, 64, payload))
	// Program.Run cannot give a packet a tag, so a program of the test's does.
	next, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.ProgramArray, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	b.must(err)
	defer next.Close()
	b.must(next.Put(uint32(0), b.TwillEgress))
	const tcIndex = 44
	tagger, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{
		asm.Mov.Imm(asm.R2, probeTag),
		asm.StoreMem(asm.R1, tcIndex, asm.R2, asm.Word),
		asm.LoadMapPtr(asm.R2, next.FD()),
		asm.Mov.Imm(asm.R3, 0),
		asm.FnTailCall.Call(),
		asm.Mov.Imm(asm.R0, 0),
		asm.Return(),
	}})
	b.must(err)
	defer tagger.Close()
	b.run(tagger, datagram(client, server, 63, payload))
}

func (b bench) wantUntouched(name string, frame []byte) {
	b.t.Helper()
	if verdict, result := b.run(b.TwillIngress, frame); verdict != passed || !bytes.Equal(result, frame) {
		b.t.Errorf("%s: got %d and\n%x for\n%x", name, verdict, result, frame)
	}
}

func TestAnActionRewritesAsTheSlowPathDid(t *testing.T) {
	b := newBench(t)
	b.teach(nil)
	rapid.Check(t, func(t *rapid.T) {
		payload := rapid.SliceOfN(rapid.Byte(), 0, 1200).Draw(t, "payload")
		verdict, result := b.run(b.TwillIngress, datagram(client, service, 64, payload))
		if want := datagram(client, server, 63, payload); verdict != redirected || !bytes.Equal(result, want) {
			t.Errorf("got %d and\n%x, want\n%x", verdict, result, want)
		}
	})
}

func TestAnActionAppliesOnlyToPacketsLikeItsProbe(t *testing.T) {
	b := newBench(t)
	b.teach(nil)
	query := datagram(client, service, 64, []byte("a query"))
	for name, frame := range map[string][]byte{
		"another TTL":       datagram(client, service, 63, nil),
		"another port":      datagram(netip.AddrPortFrom(client.Addr(), 4001), service, 64, nil),
		"another MAC":       slices.Concat([]byte{2}, query[1:]),
		"a large packet":    datagram(client, service, 64, make([]byte, 1400)),
		"a cut packet":      query[:len(query)-1],
		"a bad IP checksum": slices.Concat(query[:24], []byte{^query[24]}, query[25:]),
		"no UDP checksum":   slices.Concat(query[:40], []byte{0, 0}, query[42:]),
	} {
		b.wantUntouched(name, frame)
	}
	for name, change := range map[string]struct {
		variable *ebpf.Variable
		time     time.Duration
	}{"with no lease": {b.FlowsUntil, uptime()}, "after a change": {b.ValidSince, uptime() + 1}} {
		if verdict, _ := b.run(b.TwillIngress, query); verdict != redirected {
			t.Fatalf("the packet itself got %d", verdict)
		}
		before := timeIn(change.variable)
		setTime(change.variable, change.time)
		b.wantUntouched(name, query)
		setTime(change.variable, before)
	}
}

// A router's lower MTU reaches a pod only through the slow path, and no event tells of it.
func TestOnlySmallPacketsGoOnWithoutAProbe(t *testing.T) {
	b := newBench(t)
	payload := make([]byte, 1400)
	b.teach(payload)
	time.Sleep(time.Second + clockStep)
	if verdict, _ := b.run(b.TwillIngress, datagram(client, service, 64, payload[:1200])); verdict != redirected {
		t.Errorf("a small packet got %d", verdict)
	}
	b.wantUntouched("a large packet", datagram(client, service, 64, payload))
}

// Another CPU may be writing an entry, or the kernel giving its memory to another flow.
func TestATornActionIsNotUsed(t *testing.T) {
	b := newBench(t)
	b.teach(nil)
	var flow bpfFlow
	b.must(b.Flows.Lookup(b.key, &flow))
	query := datagram(client, service, 64, nil)
	for name, tear := range map[string]func(*bpfFlow){
		"translation": func(f *bpfFlow) { f.To.Port[1]++ },
		"interface":   func(f *bpfFlow) { f.Action.Ifindex++ },
		"next hop":    func(f *bpfFlow) { f.Action.Envelope.Macs.Dst[5]++ },
		"time":        func(f *bpfFlow) { f.Action.Seal.Learned++ },
	} {
		torn := flow
		tear(&torn)
		b.must(b.Flows.Put(b.key, torn))
		b.wantUntouched("another "+name, query)
	}
	other := netip.AddrPortFrom(client.Addr(), 4001)
	b.must(b.Flows.Put(bpfFlowKey{Tuple: encode(other, service), Ifindex: loopback}, flow))
	b.wantUntouched("another flow's action", datagram(other, service, 64, nil))

	b.must(b.Flows.Put(b.key, flow))
	if verdict, _ := b.run(b.TwillIngress, query); verdict != redirected {
		t.Errorf("the whole action gave %d", verdict)
	}
}

func TestOnlyTestedKernelsGetThePrograms(t *testing.T) {
	for release, want := range map[string]bool{
		"5.14.0-503.el9.x86_64": false, "5.15.0-119-generic": false, "6.0.19": false, "": false,
		"6.1.0-28-amd64": true, "6.12.9+bpo": true, "10.0": true,
	} {
		if err := checkReleaseName(release); (err == nil) != want {
			t.Errorf("%q: got %v", release, err)
		}
	}
}
