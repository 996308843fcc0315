// Package alloc leases a subnet and forwards nothing. It is for networks whose
// routers learn the way to pods from someone else.
package alloc

import (
	"twill/backend"
	"twill/internal/model"
	"twill/subnet"
)

type alloc struct{}

// New returns the backend, which has no options.
func New(*subnet.Keys) backend.Backend { return alloc{} }

func (alloc) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	return Plan(node)
}

func (alloc) PlanPeer(model.Node, subnet.Lease, subnet.Family) (model.PeerPlan, error) {
	return model.PeerPlan{}, nil
}

// Plan is the plan of a node that leaves forwarding to others: its pods get
// the smallest MTU of its underlays, and may take the default route.
func Plan(node model.Node) (model.NodePlan, error) {
	plan := model.NodePlan{RoutedElsewhere: true}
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
