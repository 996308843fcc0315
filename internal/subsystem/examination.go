package subsystem

import (
	"context"
	"net/netip"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/lookup"
	"twill/internal/status"
)

// An Examination is what `twill doctor` knows of the node before any check.
type Examination struct {
	Paths
	status.Status
	// NoAgent, if not nil, says why the agent gave no Status. It was then pieced
	// together from subnet.env and the kernel.
	NoAgent error
	Host    *kernel.Host
	// TunnelHint is added to a finding that the tunnel is blocked. A Check sets it
	// if this node may be the one that drops the packets.
	TunnelHint string
}

// IsLocal reports whether an address is in the node's pod subnets.
func (e *Examination) IsLocal(addr netip.Addr) bool {
	return slices.ContainsFunc(e.Subnets, func(own status.Subnet) bool { return own.Range.Contains(addr) })
}

// A Packet is the first of a connection that `twill doctor` follows.
type Packet struct {
	// Dest and Port are those after any Service's translation.
	Source, Dest netip.Addr
	Port         lookup.Port
	// In and Out name interfaces. In is empty for the node's own packet, and Out for one to the node.
	In, Out string
	// Translated says that this node's kube-proxy chose Dest.
	Translated bool
	// BothNodes says that the node at the other end follows its own part of the way.
	BothNodes bool
}

// A Tracer is a Subsystem that may drop a pod's packets.
type Tracer interface {
	// Trace is its step on the packet's way. Like Check, it runs without Start.
	Trace(ctx context.Context, node *Examination, packet Packet) status.Check
}
