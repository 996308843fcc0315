package enforcer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
)

// A drain removes the tracked connections of pods that have left, so that the
// next holder of an address can't send or receive their replies. It works
// outside the loop, because it reads the whole conntrack table.
type drain struct {
	requests chan struct{}

	mu sync.Mutex
	// pending holds, for each address, how often it was given up since it was last clean.
	pending  map[netip.Addr]int
	finished bool
	err      error
}

func newDrain() *drain {
	return &drain{requests: make(chan struct{}, 1), pending: map[netip.Addr]int{}}
}

// add has addresses count as draining. Nothing is removed before start.
func (d *drain) add(addresses []netip.Addr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, addr := range addresses {
		d.pending[addr]++
	}
}

func (d *drain) start() {
	select {
	case d.requests <- struct{}{}:
	default:
	}
}

func (d *drain) holds(addr netip.Addr) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.pending[addr] > 0
}

// poll reports whether a round has finished since the last call, and how the latest went.
func (d *drain) poll() (finished bool, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	finished, d.finished = d.finished, false
	return finished, d.err
}

func (d *drain) run(ctx context.Context, wake func()) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.requests:
		}
		d.mu.Lock()
		round := maps.Clone(d.pending)
		d.mu.Unlock()
		if len(round) == 0 {
			continue
		}

		// After a failure the addresses are released all the same: a stray
		// reply does less harm than a pod that never gets its network.
		err := deleteConnections(round)

		d.mu.Lock()
		maps.DeleteFunc(d.pending, func(addr netip.Addr, times int) bool { return round[addr] == times })
		d.finished, d.err = true, err
		d.mu.Unlock()
		wake()
	}
}

// deleteConnections deletes the entries in which one of the addresses is the
// client or the server. Unlike the library's filter, it never holds the table in memory.
func deleteConnections(addresses map[netip.Addr]int) error {
	request := func(operation, flags int) *nl.NetlinkRequest {
		return nl.NewNetlinkRequest(netlink.ConntrackTable<<8|operation, flags)
	}
	var doomed [][]byte
	dump := request(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	dump.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC, Version: nl.NFNETLINK_V0})
	err := dump.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(entry []byte) bool {
		source := uint16(nl.CTA_IP_V4_SRC)
		if nl.DeserializeNfgenmsg(entry).NfgenFamily == unix.AF_INET6 {
			source = nl.CTA_IP_V6_SRC
		}
		for _, tuple := range []uint16{nl.CTA_TUPLE_ORIG, nl.CTA_TUPLE_REPLY} {
			if addresses[kernel.Addr(attribute(entry[nl.SizeofNfgenmsg:], tuple, nl.CTA_TUPLE_IP, source))] > 0 {
				doomed = append(doomed, slices.Clone(entry))
				break
			}
		}
		return true
	})
	for _, entry := range doomed {
		// The kernel takes an entry as it listed it.
		deletion := request(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK)
		deletion.AddRawData(entry)
		if _, failure := deletion.Execute(unix.NETLINK_NETFILTER, 0); err == nil && !errors.Is(failure, unix.ENOENT) {
			err = failure
		}
	}
	if err != nil {
		return fmt.Errorf("remove the connections of pods that left: %w; check that the kernel has nf_conntrack_netlink", err)
	}
	return nil
}
