package backend

import (
	"net/netip"

	"twill/internal/kernel"
	"twill/subnet"
)

// TunnelAddresses returns the addresses of a device that carries every family in use.
func (n Node) TunnelAddresses() []netip.Prefix {
	var addresses []netip.Prefix
	for _, family := range n.Families() {
		addresses = append(addresses, n.TunnelAddress(family))
	}
	return addresses
}

// RoutesInto sends whole networks into a device that finds the peer by itself.
func RoutesInto(device string, networks subnet.Networks, metric int) []kernel.Route {
	routes := make([]kernel.Route, len(networks))
	for i, network := range networks {
		routes[i] = kernel.Route{Dst: network, Link: device, Metric: metric}
	}
	return routes
}
