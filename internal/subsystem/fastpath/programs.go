package fastpath

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"twill/internal/linux/conntrack"
	"twill/subnet"
)

// programs is the loaded eBPF object. Its maps are this agent's alone: the
// next one starts empty, so their layout may change in any release.
type programs struct {
	bpfObjects

	// mu keeps ValidSince from going back.
	mu sync.Mutex
}

// An unsupportedError says that no later try can load the programs.
type unsupportedError struct{ error }

func (e unsupportedError) Unwrap() error { return e.error }

// loadPrograms is also the probe for everything that the programs need.
func loadPrograms(families [2]bool) (*programs, error) {
	if err := checkCapabilities(); err != nil {
		return nil, err
	}
	if err := checkRelease(); err != nil {
		return nil, err
	}
	spec, err := loadBpf()
	if err != nil {
		return nil, err
	}
	secret := make([]byte, spec.Variables[bpfVarSecret].Size())
	_, _ = rand.Read(secret) // It never fails.
	if err := errors.Join(spec.Variables[bpfVarSecret].Set(secret), spec.Variables[bpfVarFamilies].Set(families)); err != nil {
		return nil, err
	}
	var p programs
	switch err := spec.LoadAndAssign(&p.bpfObjects, nil); {
	case errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE):
		return nil, fmt.Errorf("loading its eBPF programs: %w", err)
	case err != nil:
		return nil, unsupportedError{fmt.Errorf("the kernel refuses its eBPF programs: %w; they cannot run in a user namespace", err)}
	}
	return &p, nil
}

// checkCapabilities asks for CAP_PERFMON too, because without it the kernel
// fills the programs with speculation barriers.
func checkCapabilities() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("reading the agent's capabilities: %w", err)
	}
	has := func(capability int) bool { return sets[capability/32].Effective>>(capability%32)&1 != 0 }
	if has(unix.CAP_SYS_ADMIN) || has(unix.CAP_BPF) && has(unix.CAP_PERFMON) {
		return nil
	}
	return unsupportedError{errors.New("the agent lacks the capabilities BPF and PERFMON; add them to its container")}
}

// checkRelease goes by the version, because an older kernel has every feature that could
// be probed, and may accept the programs. They rely on behaviour that is tested from 6.1 on.
func checkRelease() error {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return fmt.Errorf("reading the kernel's release: %w", err)
	}
	return checkReleaseName(unix.ByteSliceToString(name.Release[:]))
}

func checkReleaseName(release string) error {
	var version [2]int
	_, _ = fmt.Sscanf(release, "%d.%d", &version[0], &version[1])
	if slices.Compare(version[:], []int{6, 1}) < 0 {
		return unsupportedError{fmt.Errorf("it needs Linux 6.1 or later, and this is %s", release)}
	}
	return nil
}

// relearn sends the next packet of every flow down the slow path.
func (p *programs) relearn() {
	p.mu.Lock()
	defer p.mu.Unlock()
	// A probe that started within this step of the clock may predate the change.
	setTime(p.ValidSince, uptime()+1)
}

// Variables fail only for a value of another size.
func setTime(v *ebpf.Variable, t time.Duration) { _ = v.Set(t) }

func timeIn(v *ebpf.Variable) (t time.Duration) {
	_ = v.Get(&t)
	return t
}

// configure leaves the wrapping to a VXLAN device that has a queue, or that fills in checksums.
func (p *programs) configure(l layout, isQueued func(index int) bool) error {
	var networks [2]bpfNetwork
	for _, family := range subnet.Families {
		network, prefix := &networks[family], l.networks[family]
		copy(network.Prefix.Bytes[:], prefix.Addr().AsSlice())
		copy(network.Mask.Bytes[:], net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()))
		network.UnderlayIfindex, network.TunnelIfindex = uint32(l.underlays[family]), uint32(l.tunnels[family].index)
		network.TunnelPort = swapOrder(l.tunnels[family].port)
		network.FirstPort, network.LastPort = l.tunnels[family].sourcePorts()
		network.MayWrap = l.tunnels[family].offloads() && !isQueued(l.tunnels[family].index)
	}
	defer p.relearn()
	return p.Networks.Set(networks)
}

// totals adds up the counters of all CPUs.
func (p *programs) totals() (sum bpfCounters) {
	var perCPU []bpfCounters
	_ = p.Totals.Lookup(uint32(0), &perCPU) // An array's elements always exist.
	for _, counters := range perCPU {
		sum.Packets += counters.Packets
		sum.Bytes += counters.Bytes
		sum.Wrapped += counters.Wrapped
	}
	return sum
}

// each visits a table, from which visit may delete.
func each[K, V any](table *ebpf.Map, visit func(*K, *V) error) error {
	const batch = 256
	keys, values := make([]K, batch), make([]V, batch)
	var cursor ebpf.MapBatchCursor
	for {
		count, err := table.BatchLookup(&cursor, keys, values, nil)
		for i := range count {
			if err := visit(&keys[i], &values[i]); err != nil {
				return err
			}
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading the programs' table: %w", err)
		}
	}
}

// uptime reads the programs' clock.
func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &now) // Every kernel has it.
	return time.Duration(now.Nano())
}

// swapOrder converts between the host's byte order and the network's.
func swapOrder(port uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, port))
}

func (t bpfTuple) addr(bytes [16]byte) netip.Addr {
	if subnet.Family(t.Family) == subnet.IPv4 {
		return netip.AddrFrom4([4]byte(bytes[:]))
	}
	return netip.AddrFrom16(bytes)
}

func (t bpfTuple) reversed() bpfTuple {
	t.Src, t.Dst, t.Port = t.Dst, t.Src, [2]uint16{t.Port[1], t.Port[0]}
	return t
}

func (f *bpfFlow) replyKey() bpfFlowKey {
	return bpfFlowKey{Tuple: f.To.reversed(), Ifindex: f.ReplyIfindex}
}

func (t bpfTuple) decode() conntrack.Tuple {
	return conntrack.Tuple{
		Protocol: t.Protocol,
		Source:   netip.AddrPortFrom(t.addr(t.Src.Bytes), swapOrder(t.Port[0])),
		Dest:     netip.AddrPortFrom(t.addr(t.Dst.Bytes), swapOrder(t.Port[1])),
	}
}
