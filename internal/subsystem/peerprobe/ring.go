package peerprobe

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"

	"twill/internal/model"
)

// successors is how many peers a node probes in every round, in each family.
const successors = 3

// A ring finds the peers that follow this node in the order of their names'
// hashes. Every node has the same order, so each is probed by the few before
// it, which are seldom in its own rack.
type ring struct {
	self uint64
	// next is indexed by family, and has the nearest first.
	next [2][]successor
}

type successor struct {
	model.PeerKey
	distance uint64
}

// answersPings is false for a peer that has left, and for Windows, whose firewall drops them.
func answersPings(peer *model.Peer) bool { return peer != nil && !peer.Lease.Windows }

func position(name string) uint64 {
	sum := sha256.Sum256([]byte(name))
	return binary.BigEndian.Uint64(sum[:])
}

// update follows a pass. It looks at every peer only when a successor has left,
// which keeps the average cost of a change constant.
func (r *ring) update(pass *model.Pass) {
	rebuild := pass.Replanned || slices.ContainsFunc(pass.Changed, func(change model.PeerChange) bool {
		return !answersPings(change.New) && r.has(change.PeerKey)
	})
	if rebuild {
		*r = ring{self: position(pass.Node.Name)}
		for key, peer := range pass.Peers {
			if answersPings(peer) {
				r.add(key)
			}
		}
		return
	}
	for _, change := range pass.Changed {
		if answersPings(pass.Peers[change.PeerKey]) && !r.has(change.PeerKey) {
			r.add(change.PeerKey)
		}
	}
}

func (r *ring) has(key model.PeerKey) bool {
	return slices.ContainsFunc(r.next[key.Family], func(s successor) bool { return s.PeerKey == key })
}

func (r *ring) add(key model.PeerKey) {
	next := slices.Concat(r.next[key.Family], []successor{{key, position(key.Name) - r.self}})
	slices.SortFunc(next, func(a, b successor) int { return cmp.Compare(a.distance, b.distance) })
	r.next[key.Family] = next[:min(len(next), successors)]
}

func (r *ring) keys() (keys []model.PeerKey) {
	for _, s := range slices.Concat(r.next[:]...) {
		keys = append(keys, s.PeerKey)
	}
	return keys
}
