package fastpath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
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

	mu    sync.Mutex
	epoch uint32
}

// An unsupportedError says that no later try can load the programs.
type unsupportedError struct{ error }

// loadPrograms is also the probe for everything that the programs need.
func loadPrograms() (*programs, error) {
	if err := checkCapabilities(); err != nil {
		return nil, err
	}
	var p programs
	switch err := loadBpfObjects(&p.bpfObjects, nil); {
	case errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE):
		return nil, fmt.Errorf("loading its eBPF programs: %w", err)
	case err != nil:
		return nil, unsupportedError{fmt.Errorf("the kernel refuses its eBPF programs: %w; they need Linux 6.1 or later, outside a user namespace", err)}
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

// relearn sends the next packet of every flow down the slow path.
func (p *programs) relearn() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.epoch++
	_ = p.Epoch.Set(p.epoch) // It fails only for a value of another size.
}

// configure leaves the wrapping to a VXLAN device that has a queue, or that fills in checksums.
func (p *programs) configure(l layout, isQueued func(index int) bool) error {
	var networks [2]bpfNetwork
	for _, family := range subnet.Families {
		network, prefix := &networks[family], l.subnets[family]
		copy(network.Subnet.Bytes[:], prefix.Addr().AsSlice())
		copy(network.Mask.Bytes[:], net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()))
		network.TunnelIfindex = uint32(l.tunnels[family].index)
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
		sum.TableFull += counters.TableFull
	}
	return sum
}

// eachFlow visits the table, from which visit may delete.
func (p *programs) eachFlow(visit func(*bpfFlowKey, *bpfFlow)) error {
	const batch = 128
	keys, flows := make([]bpfFlowKey, batch), make([]bpfFlow, batch)
	var cursor ebpf.MapBatchCursor
	for {
		count, err := p.Flows.BatchLookup(&cursor, keys, flows, nil)
		for i := range count {
			visit(&keys[i], &flows[i])
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading the flow table: %w", err)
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

func (t bpfTuple) decode() conntrack.Tuple {
	return conntrack.Tuple{
		Protocol: t.Protocol,
		Source:   netip.AddrPortFrom(t.addr(t.Src.Bytes), swapOrder(t.Port[0])),
		Dest:     netip.AddrPortFrom(t.addr(t.Dst.Bytes), swapOrder(t.Port[1])),
	}
}
