// Package peers decides which of the other nodes' leases to honour, and keeps
// their plans. The outcome depends only on the leases, never on the order in
// which they came, and a change to one costs O(1).
package peers

import (
	"fmt"
	"net/netip"
	"slices"

	"twill/internal/journal"
	"twill/internal/model"
	"twill/subnet"
)

// A Table holds every other node's lease, and what became of it.
type Table struct {
	journal *journal.Journal
	leases  map[string]*subnet.Lease
	// dirty names the leases that changed since the last Settle.
	dirty map[string]struct{}

	judge judge
	// candidates are the peers that are sound in themselves. Those that lose
	// no claim to a rival are also in accepted.
	candidates, accepted map[model.PeerKey]*model.Peer
	skipped              map[model.PeerKey]error
	claimants            claimants
}

// NewTable returns an empty table, which reports skipped peers to j.
func NewTable(j *journal.Journal) *Table {
	return &Table{
		journal: j, leases: map[string]*subnet.Lease{}, dirty: map[string]struct{}{},
		claimants:  claimants{byIdentity: [2]map[string][]*subnet.Lease{{}, {}}},
		candidates: map[model.PeerKey]*model.Peer{}, accepted: map[model.PeerKey]*model.Peer{}, skipped: map[model.PeerKey]error{},
	}
}

// Leases returns every lease by name, accepted or not. The caller must not change it.
func (t *Table) Leases() map[string]*subnet.Lease { return t.leases }

// Skipped returns why each peer that is not accepted is not. The caller must not change it.
func (t *Table) Skipped() map[model.PeerKey]error { return t.skipped }

// Record takes in a store's changes.
func (t *Table) Record(changes subnet.Changes) {
	for name, lease := range changes {
		if lease == nil {
			delete(t.leases, name)
		} else {
			t.leases[name] = lease
		}
		t.dirty[name] = struct{}{}
	}
}

// Replan has every peer planned again, for a new backend or situation. Own is
// what this node publishes.
func (t *Table) Replan(b Planner, node model.Node, own subnet.Lease) {
	t.judge = newJudge(b, node, own)
	for name := range t.leases {
		t.dirty[name] = struct{}{}
	}
}

// Settle plans what has changed, once Replan has been called. It returns the
// accepted peers, and how they differ from the last call's. Withdraw every old
// plan before wanting any new one, since peers can hand entries to each other.
func (t *Table) Settle() (map[model.PeerKey]*model.Peer, []model.PeerChange) {
	if len(t.dirty) == 0 {
		return t.accepted, nil
	}
	// affected holds each peer whose fate may have changed, with its own defect.
	affected := make(map[model.PeerKey]error, len(t.dirty))
	contested := claims{}
	for name := range t.dirty {
		for _, family := range subnet.Families {
			key := model.PeerKey{Name: name, Family: family}
			known := t.candidates[key] != nil || t.skipped[key] != nil
			t.retract(key, contested)
			peer, defect := t.judge.plan(t.leases[name], family)
			if known || peer != nil || defect != nil {
				affected[key] = defect
			}
			if peer != nil {
				t.nominate(key, peer, contested)
			}
		}
	}
	t.dirty = map[string]struct{}{}
	for key := range t.concerned(contested) {
		affected[key] = nil
	}

	changes := make([]model.PeerChange, 0, len(affected))
	for key, defect := range affected {
		old, peer := t.accepted[key], t.candidates[key]
		if peer != nil {
			defect = t.lostClaim(key, peer)
		}
		if delete(t.skipped, key); defect != nil {
			t.skipped[key] = defect
			peer, defect = nil, fmt.Errorf("skipped: %w", defect)
		}
		t.journal.Report(key.Subject(), defect)
		if peer == nil {
			delete(t.accepted, key)
		} else {
			t.accepted[key] = peer
		}
		// An unchanged peer is listed too: it may share an entry with one that left.
		if old != nil || peer != nil {
			changes = append(changes, model.PeerChange{PeerKey: key, Old: old, New: peer})
		}
	}
	return t.accepted, changes
}

// Touch has one peer planned again.
func (t *Table) Touch(name string) { t.dirty[name] = struct{}{} }

// SampleAddresses returns the public addresses of up to n peers, the same
// ones for the same leases.
func (t *Table) SampleAddresses(n int) []netip.Addr {
	first := make([]string, 0, n+1)
	for name := range t.leases {
		if i, _ := slices.BinarySearch(first, name); i < n {
			first = slices.Insert(first, i, name)
			first = first[:min(len(first), n)]
		}
	}
	var addresses []netip.Addr
	for _, name := range first {
		for _, endpoint := range t.leases[name].Endpoints {
			if endpoint.PublicIP.IsGlobalUnicast() {
				addresses = append(addresses, endpoint.PublicIP)
			}
		}
	}
	return addresses
}
