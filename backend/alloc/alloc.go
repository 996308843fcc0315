// Package alloc leases a subnet and forwards nothing. It is for networks whose
// routers learn the way to pods from someone else.
package alloc

import (
	"twill/backend"
	"twill/subnet"
)

type alloc struct{}

// New returns the backend, which has no options.
func New(*subnet.Keys, backend.Env) backend.Backend { return alloc{} }

func (alloc) PlanNode(node backend.Node, _ backend.Found) (backend.NodePlan, error) {
	return Plan(node)
}

func (alloc) PlanPeer(backend.Node, subnet.Lease, subnet.Family) (backend.PeerPlan, error) {
	return backend.PeerPlan{}, nil
}

// Plan is the plan of a node that leaves forwarding to others: its pods get
// the smallest MTU of its underlays, and may take the default route.
func Plan(node backend.Node) (backend.NodePlan, error) {
	plan := backend.NodePlan{RoutedElsewhere: true}
	for _, family := range subnet.Families {
		if !node.Underlay[family].Valid() {
			continue
		}
		mtu, err := node.MTU(family, 0, 0)
		if err != nil {
			return plan, err
		}
		if plan.MTU == 0 || mtu < plan.MTU {
			plan.MTU = mtu
		}
	}
	return plan, nil
}
