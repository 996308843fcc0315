package peers

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"twill/backend"
	"twill/subnet"
)

// A claim is something that only one node can have: a subnet, or an identity
// such as a MAC address.
type claim struct {
	subnet   netip.Prefix
	identity string
	family   subnet.Family
}

func claimsOf(key backend.PeerKey, peer *backend.Peer) []claim {
	claims := []claim{{family: key.Family, subnet: peer.Lease.Endpoints[key.Family].Subnet}}
	if peer.Plan.Identity != "" {
		claims = append(claims, claim{family: key.Family, identity: peer.Plan.Identity})
	}
	return claims
}

// nominate makes a peer a candidate, and notes each of its claims that is contested.
func (t *Table) nominate(key backend.PeerKey, peer *backend.Peer, touched map[claim]struct{}) {
	t.candidates[key] = peer
	for _, c := range claimsOf(key, peer) {
		if t.claimants[c] = append(t.claimants[c], key.Name); len(t.claimants[c]) > 1 {
			touched[c] = struct{}{}
		}
	}
}

// retract undoes nominate.
func (t *Table) retract(key backend.PeerKey, touched map[claim]struct{}) {
	peer := t.candidates[key]
	if peer == nil {
		return
	}
	delete(t.candidates, key)
	for _, c := range claimsOf(key, peer) {
		rest := slices.DeleteFunc(t.claimants[c], func(name string) bool { return name == key.Name })
		if len(rest) == 0 {
			delete(t.claimants, c)
			continue
		}
		t.claimants[c], touched[c] = rest, struct{}{}
	}
}

// lostClaim returns the reason if a rival has a better claim than this candidate.
//
// A subnet goes to the newest node, because that is who it was last given to.
// An identity stays with the oldest, because the newer one is the clone.
func (t *Table) lostClaim(key backend.PeerKey, peer *backend.Peer) error {
	own := peer.Lease.Endpoints[key.Family]
	for _, c := range claimsOf(key, peer) {
		best := peer.Lease
		for _, name := range t.claimants[c] {
			rival := t.candidates[backend.PeerKey{Name: name, Family: key.Family}].Lease
			theirs := rival.Endpoints[key.Family]
			switch {
			case c.identity == "" && compareAge(rival, best) > 0:
				best = rival
			// With the same subnet or address it is one machine under two names.
			case c.identity != "" && compareAge(rival, best) < 0 && theirs.Subnet != own.Subnet && theirs.PublicIP != own.PublicIP:
				best = rival
			}
		}
		switch {
		case best == peer.Lease:
		case c.identity == "":
			return fmt.Errorf("%s and %s both claim the subnet %s, and the newer, %[2]s, has it; delete the node that is gone", key.Name, best.Name, c.subnet)
		default:
			return fmt.Errorf("%s and %s both claim the %s, and the older, %[2]s, keeps it; give the cloned machine its own", key.Name, best.Name, c.identity)
		}
	}
	return nil
}

// compareAge orders leases from old to new, and by name where the store cannot tell.
func compareAge(a, b *subnet.Lease) int {
	return cmp.Or(a.Age.Compare(b.Age), cmp.Compare(a.Name, b.Name))
}
