package backendset

import (
	"cmp"
	"slices"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
)

// Sync gives each backend with state of its own its turn, and reports whether
// all routes are known.
func (s *Set) Sync(pass *model.Pass) (complete bool, failure error) {
	complete = true
	for _, b := range s.running {
		stateful, ok := b.Backend.(backend.Stateful)
		if b.working = true; !ok {
			continue
		}
		own := s.passFor(b, pass)
		err := stateful.Sync(own)
		var learned backend.Learned
		if learner, ok := b.Backend.(backend.Learner); ok {
			learned = learner.Learned(own)
			s.wantLearned(b, learned)
		}
		b.working = err == nil && !learned.Incomplete && !learned.Unannounced
		// A broken backend must not hold up the change that replaces it.
		complete = complete && (!learned.Incomplete || err != nil && b != s.head)
		failure = cmp.Or(failure, err)
	}
	return complete, failure
}

func (s *Set) wantLearned(b *instance, learned backend.Learned) {
	s.kernel.Withdraw(kernel.Entries{Routes: learned.Withdrawn})
	s.kernel.Want(kernel.Entries{Routes: slices.Clone(learned.Added)})
	for _, route := range learned.Withdrawn {
		delete(b.learned, route)
	}
	for _, route := range learned.Added {
		b.learned[route] = struct{}{}
	}
}

// passFor returns the pass as one backend sees it: with its own plan and peers.
func (s *Set) passFor(b *instance, pass *model.Pass) *model.Pass {
	own := *pass
	own.Plan, own.Changed = b.plan, nil
	own.Plan.Changing = pass.Plan.Changing
	update := func(key model.PeerKey, peer *model.Peer) {
		change := model.PeerChange{PeerKey: key, Old: b.peers[key], New: s.peerFor(b, pass.Node, peer)}
		change.Rerouted = change.New == nil && peer != nil && len(peer.Plan.Routes) > 0
		if delete(b.peers, key); change.New != nil {
			b.peers[key] = change.New
		}
		if change.Old != nil || change.New != nil {
			own.Changed = append(own.Changed, change)
		}
	}
	if b.peers == nil {
		b.peers, own.Replanned = map[model.PeerKey]*model.Peer{}, true
		for key, peer := range pass.Peers {
			update(key, peer)
		}
	} else {
		for _, change := range pass.Changed {
			update(change.PeerKey, change.New)
		}
	}
	own.Peers = b.peers
	return &own
}

// peerFor returns nil for a peer that is none of a backend's business. A Verifier
// gets the peers that offer it before they move, and any other only afterwards.
func (s *Set) peerFor(b *instance, node model.Node, peer *model.Peer) *model.Peer {
	if peer == nil {
		return nil
	}
	if _, verifier := b.Backend.(backend.Verifier); !verifier && s.sendsBy(peer.Lease.Name) != b {
		return nil
	}
	switch seen, _, err := s.project(b, node, peer.Lease); {
	case err != nil:
		return nil
	case seen == peer.Lease:
		return peer
	default:
		return &model.Peer{Lease: seen, Plan: peer.Plan}
	}
}
