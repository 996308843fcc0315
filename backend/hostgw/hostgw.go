// Package hostgw sends pod traffic as it is, with a route through each peer.
// Every node must be on a link with every other.
package hostgw

import (
	"fmt"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

type hostGW struct{}

// New returns the backend, which has no options.
func New(*subnet.Keys) backend.Backend { return hostGW{} }

func (hostGW) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	for _, family := range node.Families() {
		if underlay := node.Underlay[family]; underlay.Public != underlay.Address {
			return model.NodePlan{}, fmt.Errorf("host-gw cannot cross NAT, and this node's public address %s is not its own, %s; remove the public address setting, or use vxlan",
				underlay.Public, underlay.Address)
		}
	}
	mtu, err := node.PlainMTU()
	return model.NodePlan{MTU: mtu}, err
}

func (hostGW) PlanPeer(node model.Node, peer subnet.Lease, family subnet.Family) (model.PeerPlan, error) {
	var plan model.PeerPlan
	if _, err := backend.PublicIP(peer, family); err != nil {
		return plan, err
	}
	route, err := node.DirectRoute(peer.Endpoints[family])
	if err != nil {
		return plan, fmt.Errorf("%w, and host-gw cannot cross a router; use vxlan with DirectRouting, which tunnels only where it must", err)
	}
	plan.Routes = []kernel.Route{route}
	return plan, nil
}
