package etcd

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"twill/subnet"
)

// An ownership describes the record that this node last held.
type ownership struct {
	name    string
	subnets subnets
	// created tells the record from a later one of the same name.
	created int64
	// addresses are those under which it held the record.
	addresses [2]subnet.Endpoint
	// moved says that it took the record over from its former address. A clone
	// of a machine does that too, so whoever moved yields in a conflict.
	moved bool
}

func (h ownership) is(r *record) bool { return r.lease.Name == h.name && r.created == h.created }

// holds reports whether a lease has subnets, and says what a claim says.
func holds(lease subnet.Lease, claim subnet.Claim) bool {
	value, err := formatValue(claim)
	want := parseLease(lease.Name, value)
	return err == nil && want.Defect == "" && lease.Backend == want.Backend && lease.Endpoints == want.Endpoints && lease.Offers == want.Offers
}

func wantedSubnets(claim subnet.Claim) subnets {
	return subnet.Lease{Endpoints: claim.Endpoints}.Subnets()
}

// findOwn returns this node's record, if it has one.
func (s *Store) findOwn(claim subnet.Claim) *record {
	if claim.Backend == "" {
		return s.findLocal()
	}
	if r := s.records[s.ownership.name]; r != nil {
		stillOurs := sameHost(r.lease.Endpoints, claim.Endpoints) || sameHost(r.lease.Endpoints, s.ownership.addresses)
		if stillOurs || s.ownership.is(r) && !r.reserved() && !s.ownership.moved {
			return r
		}
	}
	candidates := s.atAddress(claim.Endpoints)
	if r := s.records[formatName(wantedSubnets(claim))]; r != nil && s.ownership.name == "" && !r.reserved() {
		former := [2]subnet.Endpoint{{PublicIP: claim.Former[subnet.IPv4]}, {PublicIP: claim.Former[subnet.IPv6]}}
		if sameHost(r.lease.Endpoints, former) {
			candidates = append([]*record{r}, candidates...)
		}
	}
	// A reservation was made by the operator, and comes before any lease.
	if i := slices.IndexFunc(candidates, (*record).reserved); i >= 0 {
		return candidates[i]
	} else if len(candidates) > 0 {
		return candidates[0]
	}
	return nil
}

// findLocal guesses this node's record before it has chosen its address, so
// that it can keep what it published, and doesn't take itself for a peer.
func (s *Store) findLocal() *record {
	addrs, _ := net.InterfaceAddrs() // Without a guess, the claim settles it a moment later.
	for _, addr := range addrs {
		if local, err := netip.ParsePrefix(addr.String()); err == nil {
			var endpoints [2]subnet.Endpoint
			endpoints[subnet.FamilyOf(local.Addr())].PublicIP = local.Addr()
			if found := s.atAddress(endpoints); len(found) > 0 {
				return found[0]
			}
		}
	}
	return nil
}

// atAddress returns the records of one host, oldest first.
func (s *Store) atAddress(endpoints [2]subnet.Endpoint) []*record {
	var found []*record
	for _, r := range s.records {
		if sameHost(r.lease.Endpoints, endpoints) {
			found = append(found, r)
		}
	}
	slices.SortFunc(found, func(a, b *record) int { return cmp.Compare(a.created, b.created) })
	return found
}

// A change is a write that brings etcd in line with the claim.
type change struct {
	name  string
	value []byte
	// over is the record of that name, or nil if this is an allocation.
	over *record
	// stale lists this node's other leases, which go.
	stale []*record
}

// plan returns the write that the claim needs, given this node's record, if any.
func (s *Store) plan(claim subnet.Claim, own *record) (*change, error) {
	value, err := formatValue(claim)
	if err != nil {
		return nil, err
	}
	stale := slices.DeleteFunc(s.atAddress(claim.Endpoints), func(r *record) bool { return r == own || r.reserved() })
	wanted := wantedSubnets(claim)
	if s.ownership.name != "" {
		wanted = s.ownership.subnets
	}
	switch {
	case own == nil:
	case s.network.fits(own):
		return &change{name: own.lease.Name, value: value, over: own, stale: stale}, nil
	case own.reserved():
		return nil, fmt.Errorf("this node's reservation %s%s does not fit the network %s: it needs one subnet in each of its families, and no other; correct or delete that key",
			s.leaseDir, own.lease.Name, s.network.config.Networks)
	default:
		wanted, stale = own.lease.Subnets(), append(stale, own)
	}
	var taken []*record
	for _, r := range s.records {
		if !slices.Contains(stale, r) {
			taken = append(taken, r)
		}
	}
	held, err := s.network.allocate(wanted, taken)
	if err != nil {
		return nil, err
	}
	name := formatName(held)
	stale = slices.DeleteFunc(stale, func(r *record) bool { return r.lease.Name == name })
	return &change{name: name, value: value, over: s.records[name], stale: stale}, nil
}
