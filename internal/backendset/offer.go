package backendset

import (
	"encoding/json"
	"fmt"
	"slices"

	"twill/backend"
	"twill/backend/vxlan"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

// An offer says that a node can receive by one backend. Its JSON is published.
type offer struct {
	backend.Format
	Role role
	mtuRange
	// Data is what Flannel's backend data would be, by family.
	Data [2]string `json:",omitzero"`
	// Idle says that the node sends to no peer by it.
	Idle bool `json:",omitempty"`
	// Closing says that no peer should begin to use it.
	Closing bool `json:",omitempty"`
	// Peers names those that are replacing their key, and are sent to by it.
	Peers []string `json:",omitempty"`
}

// A role says what a node wants of a backend.
type role string

const (
	roleTarget role = "target"
	// roleShared is that of an interim backend that runs for a peer's sake.
	roleShared role = "shared"
	roleOld    role = "old"
)

// cost is what a node holds against using a backend. A pair takes the lowest sum.
func (r role) cost() int {
	switch r {
	case roleTarget:
		return 0
	case roleShared:
		return 1
	default:
		return 2
	}
}

func (s *Set) roleOf(b *instance) role {
	switch {
	case b == s.head:
		return roleTarget
	case b.shared:
		return roleShared
	default:
		return roleOld
	}
}

// maxOffers is more than changes on top of changes come to.
const maxOffers = 16

// parseOffers returns none if they are unreadable or stale: Flannel, if it is put
// back, leaves them on the Node.
func parseOffers(lease subnet.Lease) []offer {
	var offers []offer
	if lease.Offers == "" || json.Unmarshal([]byte(lease.Offers), &offers) != nil || len(offers) > maxOffers ||
		!slices.ContainsFunc(offers, func(o offer) bool { return o.Type == lease.Backend }) {
		return nil
	}
	return offers
}

// Record takes in a store's changes.
func (s *Set) Record(changes subnet.Changes) {
	for name, lease := range changes {
		delete(s.offers, name)
		delete(s.changing, name)
		if len(s.running) > 1 {
			s.dirty[name] = true
		}
		if lease == nil {
			continue
		}
		if offers := parseOffers(*lease); offers != nil {
			if s.offers[name] = offers; len(offers) > 1 || offers[0].Interim || offers[0].changing() {
				s.changing[name] = true
			}
		}
	}
}

// offersOf returns a peer's offers, or the one that Flannel's part of its lease implies.
func (s *Set) offersOf(lease *subnet.Lease) []offer {
	if offers := s.offers[lease.Name]; offers != nil {
		return offers
	}
	if format := impliedFormat(*lease, s.config.BackendType); format.Type != "" && lease.Defect == "" && lease.HasSubnets() {
		return []offer{{Format: format, Role: roleTarget}}
	}
	return nil
}

func impliedFormat(lease subnet.Lease, configured string) backend.Format {
	if runs := lease.Runs(configured); runs != "vxlan" {
		return backend.Format{Type: runs}
	}
	return vxlan.FormatOf(lease, &kernel.Host{})
}

// project returns a peer's lease as one backend should see it, and the peer's offer
// for that backend.
func (s *Set) project(b *instance, node model.Node, lease *subnet.Lease) (*subnet.Lease, offer, error) {
	offers := s.offers[lease.Name]
	if offers == nil {
		if runs := lease.Runs(b.format.Type); runs != b.format.Type {
			return nil, offer{}, fmt.Errorf("it runs the backend %.40q and this node %q; give every node the same Backend.Type", runs, b.format.Type)
		}
		// The lease doesn't tell ports or preshared keys apart.
		if assumed := s.assumedFor(node, lease); b.spec.Interim || assumed != nil && assumed != b {
			return nil, offer{}, fmt.Errorf("it has not begun the change to %s", b.format)
		}
		return lease, offer{Format: b.format, Role: roleTarget}, nil
	}
	i := slices.IndexFunc(offers, func(o offer) bool { return o.Format == b.format })
	if i < 0 {
		// Nodes may differ in DirectRouting for good.
		i = slices.IndexFunc(offers, func(o offer) bool {
			flipped := o.Format
			flipped.DirectRouting = !flipped.DirectRouting
			return flipped == b.format && s.find(o.Format) == nil
		})
	}
	if i < 0 {
		return nil, offer{}, fmt.Errorf("it runs the backend %.80q and this node %q; give every node the same Backend", offers[0].Format, b.format)
	}
	seen := *lease
	seen.Backend = b.format.Type
	for family, data := range offers[i].Data {
		seen.Endpoints[family].Data = data
	}
	return &seen, offers[i], nil
}

// assumedFor returns which of several backends a peer with no offers runs: the one in
// use if it fits the lease, or else the oldest that does.
func (s *Set) assumedFor(node model.Node, lease *subnet.Lease) *instance {
	if len(s.running) < 2 {
		return nil
	}
	fits := func(b *instance) bool {
		return b != nil && !b.spec.Interim && lease.Runs(b.format.Type) == b.format.Type && b.canPlan(node, lease)
	}
	if p := s.pairs[lease.Name]; p != nil && fits(s.find(p.via)) {
		return s.find(p.via)
	}
	return s.first(fits)
}

func (b *instance) canPlan(node model.Node, lease *subnet.Lease) bool {
	for _, family := range node.Families() {
		if endpoint := lease.Endpoints[family]; endpoint.Subnet.IsValid() && endpoint.Defect == "" {
			if _, err := b.PlanPeer(node, *lease, family); err != nil {
				return false
			}
		}
	}
	return lease.HasSubnets() && lease.Defect == ""
}

// speaks reports whether a backend could reach a peer.
func (s *Set) speaks(b *instance, node model.Node, lease *subnet.Lease) bool {
	seen, _, err := s.project(b, node, lease)
	return err == nil && b.canPlan(node, seen)
}

// primary returns the backend that Flannel's part of the lease describes: the one
// that most peers with no offers use, or else the oldest.
func (s *Set) primary() *instance {
	users := map[*instance]int{}
	for name, p := range s.pairs {
		if s.offers[name] == nil && len(p.receivesBy) > 0 {
			users[p.receivesBy[0]]++
		}
	}
	best := s.running[0]
	for _, b := range s.running {
		if b.ready && (!best.ready || users[b] > users[best]) {
			best = b
		}
	}
	return best
}

// Describe puts the backends into a claim.
func (s *Set) Describe(claim *subnet.Claim) {
	primary := s.primary()
	claim.Backend, claim.Offers = primary.format.Type, ""
	for family, data := range primary.plan.Data {
		claim.Endpoints[family].Data = data
	}
	// A node that has yet to change, or is done, says so to the peers that are changing.
	if len(s.running) == 1 && !primary.spec.Interim && !primary.mtu.planned.changing() && len(s.changing) == 0 {
		return
	}
	var offers []offer
	for _, b := range s.running {
		if !b.ready {
			continue
		}
		o := offer{Format: b.format, Role: s.roleOf(b), mtuRange: b.mtu.applied, Data: b.plan.Data, Idle: b.idle, Closing: b.closing()}
		if !s.head.ready && b == primary {
			o.Role = roleTarget
		}
		for name := range s.changing {
			if p := s.pairs[name]; b.shared && p != nil && p.via == b.format && p.applied && s.isReplacing(name) {
				o.Peers = append(o.Peers, name)
			}
		}
		slices.Sort(o.Peers)
		offers = append(offers, o)
	}
	text, _ := json.Marshal(offers) // Strings, numbers and booleans always marshal.
	claim.Offers = string(text)
}
