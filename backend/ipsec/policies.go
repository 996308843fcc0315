package ipsec

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
)

// The kinds of repair.
const policyKind, saKind = "xfrm-policy", "xfrm-state"

// A policyTable keeps the kernel's policies equal to the planned ones. It belongs to the loop.
type policyTable struct {
	journal *journal.Journal
	// have holds twill's and Flannel's. It is nil while the kernel cannot be read.
	want, have map[selector]action
	// dirty holds the selectors at which the two may differ, and the fault if that is damage.
	dirty map[selector]string

	// The kernel sends one event for each write, so any more show another writer.
	events atomic.Int64
	writes atomic.Int64
	// overflowed says that events may have been missed.
	overflowed atomic.Bool
}

func newPolicyTable(j *journal.Journal) *policyTable {
	return &policyTable{journal: j, want: map[selector]action{}, dirty: map[selector]string{}}
}

func (t *policyTable) isStale() bool { return t.events.Load() > t.writes.Load() || t.overflowed.Load() }

// refresh reads the kernel if another program may have written to it.
func (t *policyTable) refresh(pass *model.Pass) error {
	if t.have != nil && !t.isStale() {
		return nil
	}
	t.overflowed.Store(false)
	t.writes.Store(t.events.Load())
	before := t.have
	t.have = nil
	policies, err := readPolicies()
	if err != nil {
		return err
	}
	t.have = map[selector]action{}
	for _, p := range policies {
		if _, planned := t.want[p.selector]; planned || p.isOwn() || p.isFlannels(pass.Node.Networks) {
			t.have[p.selector] = p.action
			t.touch(p.selector)
		}
	}
	for s, wanted := range t.want {
		t.touch(s)
		if found, present := t.have[s]; before[s] == wanted && !present {
			t.dirty[s] = "missing"
		} else if before[s] == wanted && found != wanted {
			t.dirty[s] = "altered"
		}
	}
	return nil
}

func (t *policyTable) touch(s selector) {
	if _, known := t.dirty[s]; !known {
		t.dirty[s] = ""
	}
}

func (t *policyTable) plan(policies []policy) {
	for _, p := range policies {
		t.want[p.selector] = p.action
		t.touch(p.selector)
	}
}

func (t *policyTable) withdraw(policies []policy) {
	for _, p := range policies {
		delete(t.want, p.selector)
		t.touch(p.selector)
	}
}

// sendsBy returns the reqid in the kernel's outbound policy for a connection, or zero.
func (t *policyTable) sendsBy(c connection) uint32 {
	out := policiesFor(c, 0, false)[0]
	if found := t.have[out.selector]; found.from == out.from && found.to == out.to {
		return found.reqID
	}
	return 0
}

// apply writes what differs. Without prune it removes nothing.
func (t *policyTable) apply(prune bool) (failure error) {
	if t.have == nil {
		return nil
	}
	for s, fault := range t.dirty {
		var err error
		wanted, planned := t.want[s]
		switch found, present := t.have[s]; {
		case planned && found != wanted:
			err = t.put(policy{s, wanted}, fault)
		case !planned && present && !prune:
			continue
		case !planned && present:
			err = t.remove(s)
		}
		if failure = cmp.Or(failure, err); err == nil {
			delete(t.dirty, s)
		}
	}
	return failure
}

func (t *policyTable) put(p policy, fault string) error {
	if fault != "" && !t.journal.MayRepair(policyKind, p.String()) {
		return journal.ErrBackingOff
	}
	if err := p.put(); err != nil {
		return fmt.Errorf("writing the XFRM policy %s: %w", p, err)
	}
	t.writes.Add(1)
	if t.have[p.selector] = p.action; fault != "" {
		t.journal.Repaired(policyKind, p.String(), fault)
	}
	return nil
}

func (t *policyTable) remove(s selector) error {
	// Flannel has no routes, so its outbound policy is all that keeps packets off the default one.
	if s.interfaceID == 0 && s.direction == netlink.XFRM_DIR_OUT && !hasOwnRoute(s) {
		return fmt.Errorf("%w for the route that replaces Flannel's policy for %s", journal.ErrWaiting, s.dst)
	}
	switch err := s.remove(); {
	case err == nil:
		t.writes.Add(1)
	case !errors.Is(err, unix.ENOENT):
		return fmt.Errorf("removing the XFRM policy %s: %w", s, err)
	}
	delete(t.have, s)
	return nil
}

// hasOwnRoute is also true of a destination that the node cannot reach.
func hasOwnRoute(s selector) bool {
	routes, err := netlink.RouteGetWithOptions(s.dst.Addr().AsSlice(), &netlink.RouteGetOptions{FIBMatch: true})
	if err != nil {
		return errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.ENETUNREACH)
	}
	return routes[0].Protocol == kernel.OwnProtocol()
}
