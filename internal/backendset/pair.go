package backendset

import (
	"slices"
	"time"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

// A pair is this node and one peer, while several backends run.
type pair struct {
	// via is the backend by which this node sends, or zero before the first choice.
	via backend.Format
	// applied says that the kernel does so.
	applied bool
	// former is the backend before via, with the entries that the peer had in it, by family.
	former        backend.Format
	formerEntries [2]kernel.Entries
	// next is a better backend, which has yet to show that it reaches the peer.
	next *instance
	// receivesBy lists the backends by which the peer may be sending to this node.
	receivesBy []*instance
}

// reconsider has every pair decided again.
func (s *Set) reconsider() {
	if len(s.running) > 1 {
		for name := range s.peers.Leases() {
			s.dirty[name] = true
		}
		for name := range s.pairs {
			s.dirty[name] = true
		}
	}
}

// Choose picks the backend for each peer whose situation has changed. It comes
// before the peers are planned, and records the choices before any takes effect.
func (s *Set) Choose(pass *model.Pass) error {
	if len(s.running) > 1 {
		if pass.Replanned {
			s.reconsider()
		}
		for name, p := range s.pairs {
			if p.next != nil {
				s.dirty[name] = true
			}
		}
		for name := range s.dirty {
			if lease := s.peers.Leases()[name]; lease != nil && name != pass.Node.Name {
				s.choose(pass, lease)
			} else if pass.Listed {
				delete(s.pairs, name)
			} else {
				continue
			}
			delete(s.dirty, name)
		}
	} else {
		clear(s.dirty)
	}
	return s.save()
}

func (s *Set) choose(pass *model.Pass, lease *subnet.Lease) {
	node, p := pass.Node, s.pairs[lease.Name]
	if p == nil {
		p = &pair{}
		s.pairs[lease.Name] = p
	}
	current := s.find(p.via)
	// Once a pair is encrypted, only this node's own configuration takes that back.
	mustEncrypt := current != nil && current.encrypted && s.head.encrypted
	var best *instance
	var bestRank []int
	currentWorks := false
	p.next, p.receivesBy = nil, nil
	for _, b := range s.running {
		seen, theirs, err := s.project(b, node, lease)
		if err != nil || !b.ready || !b.canPlan(node, seen) {
			continue
		}
		if !theirs.Idle && (theirs.Interim || !s.hasMovedUs(lease.Name, node.Name)) {
			p.receivesBy = append(p.receivesBy, b)
		}
		if b.closing() || theirs.Closing {
			continue
		}
		currentWorks = currentWorks || b == current
		rank := []int{s.roleOf(b).cost() + theirs.Role.cost(), last(b != current), last(!b.encrypted), last(b != s.head)}
		if (b.encrypted || !mustEncrypt) && (best == nil || slices.Compare(rank, bestRank) < 0) {
			best, bestRank = b, rank
		}
	}
	if best == nil && !mustEncrypt && current != nil {
		s.move(pass, p, lease.Name, backend.Format{})
	}
	if best == nil || best == current {
		return
	}
	if verifier, ok := best.Backend.(backend.Verifier); ok && currentWorks {
		if seen, _, _ := s.project(best, node, lease); !verifier.Verify(node, *seen) {
			p.next = best
			return
		}
	}
	s.move(pass, p, lease.Name, best.format)
}

// last ranks true after false.
func last(worse bool) int {
	if worse {
		return 1
	}
	return 0
}

// hasMovedUs reports whether a peer sends to this node by a backend that it shares.
func (s *Set) hasMovedUs(peer, self string) bool {
	return slices.ContainsFunc(s.offers[peer], func(o offer) bool { return slices.Contains(o.Peers, self) })
}

func (s *Set) move(pass *model.Pass, p *pair, name string, to backend.Format) {
	p.former, p.formerEntries = p.via, [2]kernel.Entries{}
	for _, family := range subnet.Families {
		if peer := pass.Peers[model.PeerKey{Name: name, Family: family}]; peer != nil {
			p.formerEntries[family] = peer.Plan.Entries
		}
	}
	p.via, p.applied, s.file.stale = to, false, true
	s.peers.Touch(name)
}

// Finish ends a pass. Routed says that the kernel has every peer's route and no
// other, and prepared that all else on the node has followed the plan.
func (s *Set) Finish(pass *model.Pass, routed, prepared bool) {
	for _, b := range s.running {
		if prepared && b.mtu.confirm() {
			s.env.Jobs.Wake()
		}
	}
	if len(s.running) == 1 {
		return
	}
	sending, receiving := map[*instance]bool{}, map[*instance]bool{}
	allApplied := routed
	for name, p := range s.pairs {
		p.applied = p.applied || routed && s.inKernel(pass, name)
		allApplied = allApplied && p.applied
		sending[s.find(p.via)], sending[p.next] = true, true
		for _, b := range p.receivesBy {
			receiving[b] = true
		}
	}
	for _, b := range s.running {
		if !b.ready && routed && prepared && b.working && b.hasDevices(pass) {
			// The next agent must know of the offer before any peer does. Choose reports a failure.
			b.ready, s.file.stale = true, true
			b.ready = s.save() == nil
			s.reconsider()
			s.env.Jobs.Wake()
		}
		b.idle = !sending[b] && (b.idle || allApplied) && b != s.head
		wasClosing := b.closing()
		switch {
		case !b.idle || receiving[b] || b.shared || !s.head.ready:
			b.unusedSince, b.closingSince = time.Time{}, time.Time{}
		case b.unusedSince.IsZero():
			b.unusedSince = time.Now()
		case !wasClosing && time.Since(b.unusedSince) >= idleTime:
			b.closingSince = time.Now()
		}
		if b.closing() != wasClosing {
			s.reconsider()
		}
	}
}

// inKernel is false if the kernel refuses one of a peer's entries. The old route may then be in use.
func (s *Set) inKernel(pass *model.Pass, name string) bool {
	for _, family := range subnet.Families {
		if peer := pass.Peers[model.PeerKey{Name: name, Family: family}]; peer != nil && s.kernel.Check(peer.Plan.Entries) != nil {
			return false
		}
	}
	return true
}

func (b *instance) hasDevices(pass *model.Pass) bool {
	for _, device := range b.plan.Devices {
		if link, found := pass.Host.Interface(device.Name); !found || !link.Up {
			return false
		}
	}
	return true
}
