package peers

import (
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"github.com/gaissmai/bart"

	"twill/internal/model"
	"twill/subnet"
)

const cloneCure = "remove the clone from the cluster, empty its /var/lib/twill, reboot it and join it again"

// A claim is something that only one node can have: a subnet, or an identity
// such as a MAC address.
type claim struct {
	subnet   netip.Prefix
	identity string
	family   subnet.Family
}

// claimsOf returns a peer's claim to its subnet, and then any to an identity.
func claimsOf(key model.PeerKey, peer *model.Peer) []claim {
	made := []claim{{subnet: peer.Lease.Endpoints[key.Family].Subnet, family: key.Family}}
	if peer.Plan.Identity != "" {
		made = append(made, claim{identity: peer.Plan.Identity, family: key.Family})
	}
	return made
}

// claimants lists the candidates behind each claim, oldest first.
type claimants struct {
	// bySubnet also finds the subnets that overlap.
	bySubnet   bart.Table[[]*subnet.Lease]
	byIdentity [2]map[string][]*subnet.Lease
}

func (all *claimants) of(c claim) []*subnet.Lease {
	if !c.subnet.IsValid() {
		return all.byIdentity[c.family][c.identity]
	}
	leases, _ := all.bySubnet.Get(c.subnet)
	return leases
}

func (all *claimants) set(c claim, leases []*subnet.Lease) {
	switch isSubnet := c.subnet.IsValid(); {
	case isSubnet && len(leases) > 0:
		all.bySubnet.Insert(c.subnet, leases)
	case isSubnet:
		all.bySubnet.Delete(c.subnet)
	case len(leases) > 0:
		all.byIdentity[c.family][c.identity] = leases
	default:
		delete(all.byIdentity[c.family], c.identity)
	}
}

// claims is a set of claims.
type claims map[claim]struct{}

// nominate makes a peer a candidate, and notes each of its claims that is contested.
func (t *Table) nominate(key model.PeerKey, peer *model.Peer, contested claims) {
	t.candidates[key] = peer
	for _, c := range claimsOf(key, peer) {
		others := t.claimants.of(c)
		place, _ := slices.BinarySearchFunc(others, peer.Lease, subnet.CompareAge)
		if t.claimants.set(c, slices.Insert(others, place, peer.Lease)); len(others) > 0 {
			contested[c] = struct{}{}
		}
	}
	t.contestOverlaps(peer.Lease.Endpoints[key.Family].Subnet, key.Family, contested)
}

// overlaps yields the claims to subnets that hold this one or lie in it.
func (t *Table) overlaps(own netip.Prefix, family subnet.Family) iter.Seq[claim] {
	return func(yield func(claim) bool) {
		for _, others := range []iter.Seq2[netip.Prefix, []*subnet.Lease]{t.claimants.bySubnet.Supernets(own), t.claimants.bySubnet.Subnets(own)} {
			for other := range others {
				if other != own && !yield(claim{subnet: other, family: family}) {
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
		leases := t.claimants.of(c)
		place, _ := slices.BinarySearchFunc(leases, peer.Lease, subnet.CompareAge)
		if t.claimants.set(c, slices.Delete(leases, place, place+1)); len(leases) > 1 {
			contested[c] = struct{}{}
		}
	}
	t.contestOverlaps(peer.Lease.Endpoints[key.Family].Subnet, key.Family, contested)
}

// rivals yields the candidates that make any of these claims.
func (t *Table) rivals(contested claims) iter.Seq[model.PeerKey] {
	return func(yield func(model.PeerKey) bool) {
		for c := range contested {
			for _, lease := range t.claimants.of(c) {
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
	same := claim{subnet: own.Subnet, family: key.Family}
	for _, c := range slices.AppendSeq([]claim{same}, t.overlaps(own.Subnet, key.Family)) {
		for _, rival := range t.claimants.of(c) {
			if rival.Holds(key.Family, peer.Lease) {
				return fmt.Errorf("%s and %s both claim the subnet %s, and %[2]s, which is Ready, keeps it; delete the Node %[1]s and let it join again",
					key.Name, rival.Name, rival.Endpoints[key.Family].Subnet)
			}
		}
	}
	rivals := t.claimants.of(same)
	if newest := rivals[len(rivals)-1]; newest != peer.Lease && !peer.Lease.Live {
		return fmt.Errorf("%s and %s both claim the subnet %s, and the newer, %[2]s, has it; delete the node that is gone",
			key.Name, newest.Name, own.Subnet)
	}
	for _, older := range t.claimants.of(claim{identity: peer.Plan.Identity, family: key.Family}) {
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
