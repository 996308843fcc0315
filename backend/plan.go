package backend

import (
	"fmt"
	"net/netip"

	"twill/internal/linux/kernel"
	"twill/subnet"
)

// RoutesInto sends whole networks into a device that finds the peer by itself.
func RoutesInto(device string, networks subnet.Networks, metric int) []kernel.Route {
	routes := make([]kernel.Route, len(networks))
	for i, network := range networks {
		routes[i] = kernel.Route{Dst: network, Link: device, Metric: metric}
	}
	return routes
}

// PublicIP returns the address that a peer published in one family.
func PublicIP(peer subnet.Lease, family subnet.Family) (netip.Addr, error) {
	addr := peer.Endpoints[family].PublicIP
	if !addr.IsValid() {
		return addr, fmt.Errorf("it publishes no %s address; see its agent's log", family)
	}
	return addr, nil
}
