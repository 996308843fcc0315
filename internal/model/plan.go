package model

import (
	"fmt"

	"twill/internal/linux/kernel"
	"twill/subnet"
)

// NodePlan is what the node needs whoever its peers are.
type NodePlan struct {
	Devices []kernel.Device
	Routes  []kernel.Route
	// Data is the JSON to publish, by family.
	Data [2]string
	// MTU is the pods'.
	MTU int
	// ReceiveMTU is the most that peers' pods may send, which during a change may be
	// more than MTU. Backends leave it to package backendset.
	ReceiveMTU int
	// Tunnels lists what the node accepts from its peers.
	Tunnels []Tunnel
	// AsymmetricLinks are those on which, during a change of backend, a peer's
	// packets may arrive though the route to the peer takes another.
	AsymmetricLinks []string
	// RoutedElsewhere says that routers outside the node know the way to pods,
	// so pod traffic may take the default route. Otherwise it never does.
	RoutedElsewhere bool
	// Changing says that a change of backend is under way, and Encrypted that one of
	// the node's backends encrypts. Backends leave both to package backendset.
	Changing, Encrypted bool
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
	// Deviceless says that Flannel has no device for it, and so no address on one.
	Deviceless bool `json:"deviceless,omitempty"`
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
