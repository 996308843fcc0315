// Package hostgw sends pod traffic as it is, with a route through each peer.
// Every node must be on a link with every other.
package hostgw

import (
	"fmt"
	"math"

	"twill/backend"
	"twill/internal/kernel"
	"twill/subnet"
)

type hostGW struct{}

// New returns the backend, which has no options.
func New(*subnet.Keys, backend.Env) backend.Backend { return hostGW{} }

func (hostGW) PlanNode(node backend.Node, _ backend.Found) (backend.NodePlan, error) {
	plan := backend.NodePlan{MTU: math.MaxInt}
	for _, family := range node.Families() {
		mtu, err := node.MTU(family, 0, 0)
		if err != nil {
			return plan, err
		}
		if underlay := node.Underlay[family]; underlay.Public != underlay.Address {
			return plan, fmt.Errorf("host-gw cannot cross NAT, and this node's public address %s is not its own, %s; remove the public address setting, or use vxlan",
				underlay.Public, underlay.Address)
		}
		plan.MTU = min(plan.MTU, mtu)
	}
	return plan, nil
}

func (hostGW) PlanPeer(node backend.Node, peer subnet.Lease, family subnet.Family) (backend.PeerPlan, error) {
	var plan backend.PeerPlan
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
