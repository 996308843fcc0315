package backendset

import (
	"cmp"
	"fmt"
	"slices"

	"twill/internal/model"
	"twill/internal/status"
)

// An mtuState takes a backend from one MTU to another. Meanwhile pods send the smaller
// and accept the larger, until every peer's offer shows that it can do without.
type mtuState struct {
	// wanted is what the backend plans.
	wanted int
	// planned is what the pods should have, and applied what they are known to have.
	planned, applied mtuRange
	// device is the most that pods may be sending. The devices narrow only after them.
	device int
	// waiting names the peers that keep planned from being wanted.
	waiting []string
}

// An mtuRange is the most that a node's pods send, and the most that they accept. Its JSON is published.
type mtuRange struct {
	MTU, ReceiveMTU int
}

func (r mtuRange) changing() bool { return r.MTU != r.ReceiveMTU }

// follow takes in a new plan of the same backend, which only the underlay can have narrowed.
// Larger packets then no longer pass, so there is nothing to wait for.
func (m *mtuState) follow(mtu int) {
	if mtu < m.wanted {
		m.planned.ReceiveMTU, m.device = mtu, min(m.device, mtu)
	}
	m.want(mtu)
}

func (m *mtuState) want(mtu int) {
	m.wanted = mtu
	m.planned = mtuRange{min(cmp.Or(m.planned.MTU, mtu), mtu), max(m.planned.ReceiveMTU, mtu)}
	m.applied = cmp.Or(m.applied, m.planned)
	m.device = max(m.device, m.planned.MTU)
}

func (m *mtuState) settled() bool {
	return !m.planned.changing() && m.applied == m.planned && m.device == m.wanted
}

// confirm notes that the pods have followed the plan, and reports whether that is news.
func (m *mtuState) confirm() bool {
	news := m.applied != m.planned || m.device != m.planned.MTU
	m.applied, m.device = m.planned, m.planned.MTU
	return news
}

// adjust returns the backend's plan with the MTUs of the moment.
func (m *mtuState) adjust(plan model.NodePlan) model.NodePlan {
	plan.MTU, plan.ReceiveMTU = m.planned.MTU, m.planned.ReceiveMTU
	plan.Devices = slices.Clone(plan.Devices)
	for i := range plan.Devices {
		plan.Devices[i].MTU += m.device - m.wanted
	}
	return plan
}

// agreeOnMTU ends a backend's change of MTU once its peers allow.
func (s *Set) agreeOnMTU(b *instance, node model.Node) {
	m := &b.mtu
	if m.waiting = nil; !m.planned.changing() {
		return
	}
	next := mtuRange{m.wanted, m.wanted}
	for name, lease := range s.peers.Leases() {
		_, theirs, err := s.project(b, node, lease)
		if err != nil || name == node.Name || len(s.offersOf(lease)) == 0 {
			continue
		}
		// A peer with no offers may still have the old MTU. One that fits neither MTU is not waited for.
		silent := theirs.MTU == 0
		tooSmall := m.planned.MTU < m.wanted && (silent || m.planned.MTU <= theirs.ReceiveMTU && theirs.ReceiveMTU < m.wanted)
		tooLarge := m.wanted < m.planned.ReceiveMTU && (silent || m.wanted < theirs.MTU && theirs.MTU <= m.planned.ReceiveMTU)
		if tooSmall {
			next.MTU = m.planned.MTU
		}
		if tooLarge {
			next.ReceiveMTU = m.planned.ReceiveMTU
		}
		if tooSmall || tooLarge {
			m.waiting = append(m.waiting, name)
		}
	}
	m.planned, m.device = next, max(m.device, next.MTU)
}

// MTUProgress is the section of the status about a change of MTU. It is absent outside one.
const MTUProgress = status.Section[*MTUChange]("mtuChange")

// An MTUChange names the pods' next MTU, and the peers that do not have it yet.
type MTUChange struct {
	To      int      `json:"to"`
	Waiting []string `json:"waiting"`
}

func (m *mtuState) report() (status.Report, error) {
	change := &MTUChange{To: m.wanted, Waiting: slices.Sorted(slices.Values(m.waiting))}
	report, err := MTUProgress.Report(change)
	report.Rows = []status.Row{{Text: fmt.Sprintf("MTU\tchanging to %d: pods send up to %d, and accept %d", m.wanted, m.planned.MTU, m.planned.ReceiveMTU)}}
	for _, name := range change.Waiting {
		report.Rows = append(report.Rows, status.Row{List: "Peers that do not have the new MTU yet", Text: name})
	}
	return report, err
}
