package peers

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"twill/internal/model"
	"twill/subnet"
)

const cloneCure = "remove the clone from the cluster, empty its /var/lib/twill, reboot it and join it again"

// A claim is something that only one node can have: a subnet, or an identity
// such as a MAC address.
type claim struct {
	what   string
	family subnet.Family
}

// claimsOf returns a peer's claim to its subnet, and then any to an identity.
func claimsOf(key model.PeerKey, peer *model.Peer) []claim {
	made := []claim{{peer.Lease.Endpoints[key.Family].Subnet.String(), key.Family}}
	if peer.Plan.Identity != "" {
		made = append(made, claim{peer.Plan.Identity, key.Family})
	}
	return made
}

// claims is a set of claims.
type claims map[claim]struct{}

// nominate makes a peer a candidate, and notes each of its claims that is contested.
func (t *Table) nominate(key model.PeerKey, peer *model.Peer, contested claims) {
	t.candidates[key] = peer
	for _, c := range claimsOf(key, peer) {
		place, _ := slices.BinarySearchFunc(t.claimants[c], peer.Lease, subnet.CompareAge)
		if t.claimants[c] = slices.Insert(t.claimants[c], place, peer.Lease); len(t.claimants[c]) > 1 {
			contested[c] = struct{}{}
		}
	}
	own := peer.Lease.Endpoints[key.Family].Subnet
	t.subnets.Insert(own)
	t.contestOverlaps(own, key.Family, contested)
}

// overlaps yields the claims to subnets that hold this one or lie in it.
func (t *Table) overlaps(own netip.Prefix, family subnet.Family) iter.Seq[claim] {
	return func(yield func(claim) bool) {
		for _, others := range []iter.Seq[netip.Prefix]{t.subnets.Supernets(own), t.subnets.Subnets(own)} {
			for other := range others {
				if other != own && !yield(claim{other.String(), family}) {
					return
				}
			}
		}
	}
}

func (t *Table) contestOverlaps(own netip.Prefix, family subnet.Family, contested claims) {
	for c := range t.overlaps(own, family) {
		contested[c] = struct{}{}
	}
}

// retract undoes nominate.
func (t *Table) retract(key model.PeerKey, contested claims) {
	peer := t.candidates[key]
	if peer == nil {
		return
	}
	delete(t.candidates, key)
	for _, c := range claimsOf(key, peer) {
		place, _ := slices.BinarySearchFunc(t.claimants[c], peer.Lease, subnet.CompareAge)
		if t.claimants[c] = slices.Delete(t.claimants[c], place, place+1); len(t.claimants[c]) > 0 {
			contested[c] = struct{}{}
		} else {
			delete(t.claimants, c)
		}
	}
	own := peer.Lease.Endpoints[key.Family].Subnet
	if t.claimants[claim{own.String(), key.Family}] == nil {
		t.subnets.Delete(own)
	}
	t.contestOverlaps(own, key.Family, contested)
}

// rivals yields the candidates that make any of these claims.
func (t *Table) rivals(contested claims) iter.Seq[model.PeerKey] {
	return func(yield func(model.PeerKey) bool) {
		for c := range contested {
			for _, lease := range t.claimants[c] {
				if !yield(model.PeerKey{Name: lease.Name, Family: c.family}) {
					return
				}
			}
		}
	}
}

// concerned yields the candidates that a change to these claims can touch: the
// rivals, and those that share an identity, and so a kernel entry, with one.
func (t *Table) concerned(contested claims) iter.Seq[model.PeerKey] {
	wider := claims{}
	for key := range t.rivals(contested) {
		for _, c := range claimsOf(key, t.candidates[key]) {
			wider[c] = struct{}{}
		}
	}
	return t.rivals(wider)
}

// lostClaim returns the reason if a rival has a better claim than this candidate.
//
// A subnet stays with the oldest live node. If none is live it goes to the newest,
// because that is who it was last given to.
// An identity stays with the oldest, because the newer one is the clone.
func (t *Table) lostClaim(key model.PeerKey, peer *model.Peer) error {
	own := peer.Lease.Endpoints[key.Family]
	same := claim{own.Subnet.String(), key.Family}
	for _, c := range slices.AppendSeq([]claim{same}, t.overlaps(own.Subnet, key.Family)) {
		for _, rival := range t.claimants[c] {
			if rival.Holds(key.Family, peer.Lease) {
				return fmt.Errorf("%s and %s both claim the subnet %s, and %[2]s, which is Ready, keeps it; delete the Node %[1]s and let it join again",
					key.Name, rival.Name, rival.Endpoints[key.Family].Subnet)
			}
		}
	}
	rivals := t.claimants[same]
	if newest := rivals[len(rivals)-1]; newest != peer.Lease && !peer.Lease.Live {
		return fmt.Errorf("%s and %s both claim the subnet %s, and the newer, %[2]s, has it; delete the node that is gone",
			key.Name, newest.Name, own.Subnet)
	}
	for _, older := range t.claimants[claim{peer.Plan.Identity, key.Family}] {
		if older == peer.Lease {
			break
		}
		// With the same subnet or address, it is one machine under two names.
		if theirs := older.Endpoints[key.Family]; theirs.Subnet != own.Subnet && theirs.PublicIP != own.PublicIP {
			return fmt.Errorf("%s and %s both claim the %s, and the older, %[2]s, keeps it; %[4]s",
				key.Name, older.Name, peer.Plan.Identity, cloneCure)
		}
	}
	return nil
}
