// Package backend defines how packets get from one node's pods to another's.
// Each subpackage is one way, and package catalog lists them.
package backend

import (
	"log/slog"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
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
type Constructor func(options *subnet.Keys, env Env) Backend

// Env is what a backend gets from the agent.
type Env struct {
	Log     *slog.Logger
	Journal *journal.Journal
	// StateDir outlives a reboot.
	StateDir string
	// AllowChange permits settings that cut the node off from its peers until
	// they change too.
	AllowChange bool
}

// Found is what an earlier agent left, so that a backend can keep its identity.
type Found struct {
	// Lease is the last that this node published, or zero.
	Lease subnet.Lease
	Host  *kernel.Host
}
