// Package model holds the types that the agent, its backends and its subsystems
// share: the node, its peers and pods, their plans, and the pass that carries them.
package model

import (
	"strings"

	"twill/internal/linux/kernel"
	"twill/subnet"
)

// A PeerKey names one family of one peer.
type PeerKey struct {
	Name   string
	Family subnet.Family
}

// Subject is the name under which the journal holds the peer's problem.
func (key PeerKey) Subject() string { return peerSubject + key.Name + " " + key.Family.String() }

const peerSubject = "peer "

// IsPeerSubject reports whether a problem's subject is a peer, rather than this node.
func IsPeerSubject(subject string) bool { return strings.HasPrefix(subject, peerSubject) }

// A Peer is a lease that was accepted, with its plan. It never changes.
type Peer struct {
	Lease *subnet.Lease
	Plan  PeerPlan
}

// A PeerChange is a peer's arrival, change or departure. Old or New may be nil.
type PeerChange struct {
	PeerKey
	Old, New *Peer
	// Rerouted tells a backend that the peer has left it for another, whose route takes the place of its own.
	Rerouted bool
}

// A Pass is one turn of the agent's loop, as handed to all that follows the
// plan. It is valid only during the call.
type Pass struct {
	Config *subnet.Config
	Node   Node
	Plan   NodePlan
	Host   *kernel.Host
	// Replanned says that Config, Node or Plan differs from the last pass's, or
	// that there was none.
	Replanned bool
	// Peers holds every accepted peer, and Changed those that differ from the
	// last pass's. Each change is handed over once, even if Sync then fails.
	Peers   map[PeerKey]*Peer
	Changed []PeerChange
	// PeerSubnets follows Peers. It is the same in every pass.
	PeerSubnets *PeerSubnets
	// Listed says that Peers is complete. Until then, prune nothing.
	Listed bool
	// Unleased says that the store has taken the node's subnets away. Node
	// still has the last ones.
	Unleased bool
	// Links says which of the kernel's links have changed since the last pass, pods' veths included.
	Links kernel.LinkChanges
	// Endpoints returns the table of local pods. It is read only if someone asks,
	// and the pointer is the same until something changes. A job may call it too.
	Endpoints func() (*Endpoints, error)
	// RereadEndpoints has the next call look again at the ports with no record. The
	// node gets no event when an address changes inside a pod.
	RereadEndpoints func()
	// HeldBy names the first subsystem of this pass under whose failure no pod should start.
	HeldBy string
	// Tick says that this pass is the heartbeat: the time for a
	// cheap look at whatever sends no events.
	Tick bool
}
