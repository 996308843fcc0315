// Package backend defines how packets get from one node's pods to another's.
// Each subpackage is one backend, and package catalog lists them.
package backend

import (
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// A Backend plans: it returns values and changes nothing. The agent's loop
// applies the plans, repairs them, and removes what is no longer planned.
type Backend interface {
	// PlanNode plans what the node needs whoever its peers are.
	PlanNode(node model.Node, found Found) (model.NodePlan, error)
	// PlanPeer plans the way to one peer's subnet in one family. The agent has
	// checked the lease's backend type, and that this subnet is the peer's to
	// claim. After an error the peer is skipped and reported.
	PlanPeer(node model.Node, peer subnet.Lease, family subnet.Family) (model.PeerPlan, error)
}

// A Constructor makes a backend from its options. It reports bad ones through
// options.Fail, and touches nothing.
type Constructor func(options *subnet.Keys) Backend

// Found is what an earlier agent left, so that a backend can keep its identity.
type Found struct {
	// Lease is the last that this node published, or zero.
	Lease subnet.Lease
	Host  *kernel.Host
}

// A Stateful backend has state that package kernel doesn't model, such as
// WireGuard's peers or BGP's sessions, and keeps it as a subsystem.
//
// Start comes before the first PlanNode, and Sync between the devices and the
// routes. Its jobs end when it is closed. If it is the last of its type, Remove is
// called first.
type Stateful interface {
	Backend
	subsystem.Subsystem
}

// A Learner is a Stateful backend whose routes do not all follow from leases.
type Learner interface {
	// Learned is called after each Sync, and returns the changes since the last call.
	Learned(pass *model.Pass) Learned
}

// Learned is a change to the routes that a Learner adds to the plan.
type Learned struct {
	Added, Withdrawn []kernel.Route
	// Incomplete says that more are expected, so no route may be pruned yet,
	// and the node is not ready.
	Incomplete bool
	// Unannounced says that the network does not know the way to this node yet, so
	// peers should keep to the old backend.
	Unannounced bool
}
