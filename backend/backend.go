// Package backend defines how packets get from one node's pods to another's.
// Each subpackage is one way, and package catalog lists them.
package backend

import (
	"fmt"
	"log/slog"
	"net/netip"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/underlay"
	"twill/subnet"
)

// A Backend plans: it returns values and changes nothing. The agent's loop
// applies the plans, repairs them, and removes what is no longer planned.
type Backend interface {
	// PlanNode plans what the node needs whoever its peers are.
	PlanNode(node Node, found Found) (NodePlan, error)
	// PlanPeer plans the way to one peer's subnet in one family. The agent has
	// checked the lease's backend type, and that this subnet is the peer's to
	// claim. After an error the peer is skipped and reported.
	PlanPeer(node Node, peer subnet.Lease, family subnet.Family) (PeerPlan, error)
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

// Node is this node's situation. Whenever it changes, everything is planned again.
type Node struct {
	// Name is the Node's, or the lease's.
	Name string
	// Networks holds the pod networks. A family without one is not in use.
	Networks subnet.Networks
	// Subnets is indexed by family. It is zero until the store grants a lease,
	// and then only the Data of the node's plan is used.
	Subnets [2]netip.Prefix
	// Underlay is indexed by family. At least one is valid, but not always
	// that of a family in use: MTU says so.
	Underlay [2]underlay.Underlay
	Segments underlay.Segments
	// Annotations are the node's own settings from the store.
	Annotations map[string]string
}

// Found is what an earlier agent left, so that a backend can keep its identity.
type Found struct {
	// Lease is the last that this node published, or zero.
	Lease subnet.Lease
	Host  *kernel.Host
}

// NodePlan is what the node needs whoever its peers are.
type NodePlan struct {
	Devices []kernel.Device
	Routes  []kernel.Route
	// Data is the JSON to publish, by family.
	Data [2]string
	// MTU is the pods'.
	MTU int
	// Tunnels lists what the node accepts from its peers.
	Tunnels []Tunnel
	// RoutedElsewhere says that routers outside the node know the way to pods,
	// so pod traffic may take the default route. Otherwise it never does.
	RoutedElsewhere bool
}

// A Tunnel is one kind of outer packet.
type Tunnel struct {
	// Family is the outer packet's.
	Family subnet.Family `json:"family"`
	// Device is where its content comes out.
	Device string `json:"device"`
	// Protocol is an IP protocol number, and Port is for UDP only.
	Protocol uint8  `json:"protocol"`
	Port     uint16 `json:"port,omitempty"`
	// VXLAN says that only packets with this VNI are twill's.
	VXLAN bool   `json:"vxlan,omitempty"`
	VNI   uint32 `json:"vni,omitempty"`
	// Authenticated says that the tunnel checks its senders by itself.
	Authenticated bool `json:"authenticated,omitempty"`
}

// String names the outer packets as a firewall's rule would.
func (t Tunnel) String() string {
	if t.Port != 0 {
		return fmt.Sprintf("UDP port %d", t.Port)
	}
	return fmt.Sprintf("IP protocol %d", t.Protocol)
}

// PeerPlan is the way to one peer's subnet.
type PeerPlan struct {
	kernel.Entries
	// Identity names something that no two nodes may share, such as
	// "MAC address 02:42:c0:a8:00:01". It may be empty.
	Identity string
}
