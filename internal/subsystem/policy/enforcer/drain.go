package enforcer

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"sync"

	"twill/internal/job"
	"twill/internal/linux/conntrack"
)

// A drain removes the tracked connections of pods that have left, so that the
// next pod with an address can't send or receive their replies. It is a job of
// its own, because it reads the whole conntrack table.
type drain struct {
	job  *job.Job
	wake func()

	mu sync.Mutex
	// pending holds, for each address, how often it was released since it was last clean.
	pending  map[netip.Addr]int
	finished bool
	err      error
}

func newDrain(j *job.Job, wake func()) *drain {
	return &drain{job: j, wake: wake, pending: map[netip.Addr]int{}}
}

// add has addresses count as draining. Nothing is removed before start.
func (d *drain) add(addresses []netip.Addr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, addr := range addresses {
		d.pending[addr]++
	}
}

func (d *drain) has(addr netip.Addr) bool {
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

// start begins a round for the addresses that were added so far.
func (d *drain) start() {
	d.mu.Lock()
	round := maps.Clone(d.pending)
	d.mu.Unlock()
	if len(round) == 0 {
		return
	}
	d.job.Submit(func(ctx context.Context) error {
		err := conntrack.DeleteFunc(ctx, conntrack.Filter{}, func(entry conntrack.Entry) bool {
			return round[entry.Original.Source.Addr()] > 0 || round[entry.Reply.Source.Addr()] > 0
		})
		if err != nil {
			err = fmt.Errorf("remove the connections of pods that left: %w; check that the kernel has nf_conntrack_netlink", err)
		}
		// After a failure the addresses are released all the same: a stray
		// reply does less harm than a pod that never gets its network.
		d.mu.Lock()
		maps.DeleteFunc(d.pending, func(addr netip.Addr, times int) bool { return round[addr] == times })
		d.finished, d.err = true, err
		d.mu.Unlock()
		d.wake()
		return nil
	})
}
