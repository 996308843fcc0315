package peers

import (
	"errors"
	"fmt"

	"twill/internal/model"
	"twill/subnet"
)

// A Planner plans the way to one peer's subnet. Every backend is one.
type Planner interface {
	PlanPeer(node model.Node, peer subnet.Lease, family subnet.Family) (model.PeerPlan, error)
}

// A judge checks one lease at a time against this node, and plans it.
type judge struct {
	backend Planner
	node    model.Node
	own     subnet.Lease
	// identities are this node's, by family, as its peers see them.
	identities [2]string
}

func newJudge(b Planner, node model.Node, own subnet.Lease) judge {
	j := judge{backend: b, node: node, own: own}
	for _, family := range node.Families() {
		if plan, err := b.PlanPeer(node, own, family); err == nil {
			j.identities[family] = plan.Identity
		}
	}
	return j
}

// plan returns a lease's peer in one family, or why it is skipped, or neither
// if the lease has no part in that family.
func (j judge) plan(lease *subnet.Lease, family subnet.Family) (*model.Peer, error) {
	// A store that knows nodes by address lists this one's lease until it is claimed.
	if lease == nil || lease.Name == j.own.Name || !j.node.Networks.Has(family) {
		return nil, nil
	}
	if lease.Defect != "" {
		return nil, errors.New(lease.Defect)
	}
	if !lease.Endpoints[family].Subnet.IsValid() {
		return nil, nil
	}
	if defect := lease.Endpoints[family].Defect; defect != "" {
		return nil, errors.New(defect)
	}
	if err := j.check(lease, family); err != nil {
		return nil, err
	}
	plan, err := j.backend.PlanPeer(j.node, *lease, family)
	if err != nil {
		return nil, err
	}
	if plan.Identity != "" && plan.Identity == j.identities[family] {
		return nil, fmt.Errorf("%s and this node, %s, both claim the %s; %s", lease.Name, j.own.Name, plan.Identity, cloneCure)
	}
	return &model.Peer{Lease: lease, Plan: plan}, nil
}

func (j judge) check(lease *subnet.Lease, family subnet.Family) error {
	theirs, underlay := lease.Endpoints[family], j.node.Underlay[family]
	switch {
	case !j.node.Networks.Covers(theirs.Subnet):
		return fmt.Errorf("its subnet %s lies outside the pod network %s; add its range to %s",
			theirs.Subnet, j.node.Networks.Of(family), family.Key("Network"))
	case theirs.Subnet.Overlaps(j.node.Subnets[family]):
		return fmt.Errorf("%s and this node, %s, both claim the subnet %s; delete the node that is gone", lease.Name, j.own.Name, theirs.Subnet)
	case theirs.Subnet.Contains(underlay.Address) || theirs.Subnet.Contains(theirs.PublicIP):
		return fmt.Errorf("its subnet %s covers the nodes' own addresses; use a pod network that is apart from them", theirs.Subnet)
	case !theirs.PublicIP.IsValid():
		return nil // The backend knows whether it needs one.
	case !theirs.PublicIP.IsGlobalUnicast() || subnet.FamilyOf(theirs.PublicIP) != family || j.node.Subnets[family].Contains(theirs.PublicIP):
		return fmt.Errorf("%s cannot be a node's %s address; check its --iface and --public-ip", theirs.PublicIP, family)
	case theirs.PublicIP == underlay.Address:
		return fmt.Errorf("it publishes this node's own address, %s; delete it if it is gone, or set its --iface", theirs.PublicIP)
	}
	return nil
}
