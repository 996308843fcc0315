package backend

import (
	"context"
	"net/netip"

	"twill/internal/linux/kernel"
	"twill/internal/model"
)

// A Driver is a backend with state that package kernel doesn't model, such as
// WireGuard's peers or BGP's sessions.
type Driver interface {
	Backend
	// Run does the backend's background work until ctx ends, from before the
	// first PlanNode. It calls wake when it needs a pass. An error ends the agent.
	Run(ctx context.Context, wake func()) error
	// Sync is called on every pass, after the devices were seen to and before
	// the routes. It must not block, and must cost next to nothing when
	// nothing changed. It returns routes that it has learned, if they changed.
	Sync(pass *model.Pass) (Learned, error)
}

// A Speaker is a backend that holds sessions with routers.
type Speaker interface {
	// Sessions is called between passes, and must not block.
	Sessions() []Session
}

// A Session is the state of the exchange with one router.
type Session struct {
	Address netip.Addr `json:"address"`
	ASN     uint32     `json:"asn"`
	// State is the protocol's word for it, and Up says that it is established.
	State string `json:"state"`
	Up    bool   `json:"up"`
	// Accepted counts the routes taken from the router.
	Accepted int `json:"accepted"`
}

// Learned is a change to the routes that a Driver adds to the plan.
type Learned struct {
	Added, Withdrawn []kernel.Route
	// Incomplete says that more are expected, so no route may be pruned yet,
	// and the node is not ready.
	Incomplete bool
}
