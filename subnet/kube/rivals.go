package kube

import "twill/subnet"

// rivals finds the peers whose podCIDRs overlap this node's, at a cost of O(1)
// for a peer's change.
type rivals struct {
	own                subnet.Lease
	peers, overlapping map[string]*subnet.Lease
}

func (r *rivals) record(changes subnet.Changes) {
	if r.peers == nil {
		r.peers, r.overlapping = make(map[string]*subnet.Lease, len(changes)), map[string]*subnet.Lease{}
	}
	for name, lease := range changes {
		delete(r.peers, name)
		if delete(r.overlapping, name); lease != nil {
			r.peers[name] = lease
			r.check(lease)
		}
	}
}

func (r *rivals) setOwn(own *node) {
	before := r.own.Subnets()
	if r.own = (subnet.Lease{}); own != nil {
		r.own = own.lease
	}
	if r.own.Subnets() != before {
		clear(r.overlapping)
		for _, lease := range r.peers {
			r.check(lease)
		}
	}
}

func (r *rivals) check(lease *subnet.Lease) {
	for family, cidr := range r.own.Subnets() {
		if cidr.Overlaps(lease.Endpoints[family].Subnet) {
			r.overlapping[lease.Name] = lease
		}
	}
}

// holder returns the oldest peer that keeps a subnet against this node, or nil.
// A newer peer never counts: it would keep an older node from turning Ready again.
func (r *rivals) holder() (oldest *subnet.Lease) {
	for _, lease := range r.overlapping {
		if lease.Live && subnet.CompareAge(lease, &r.own) < 0 && (oldest == nil || subnet.CompareAge(lease, oldest) < 0) {
			oldest = lease
		}
	}
	return oldest
}
