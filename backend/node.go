package backend

import (
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"

	"twill/internal/linux/kernel"
	"twill/subnet"
)

// Equal reports whether two situations are the same.
func (n Node) Equal(other Node) bool {
	return n.Name == other.Name && n.Subnets == other.Subnets && n.Underlay == other.Underlay && slices.Equal(n.Networks, other.Networks) &&
		slices.Equal(n.Segments, other.Segments) && maps.Equal(n.Annotations, other.Annotations)
}

// Families returns the families in use.
func (n Node) Families() []subnet.Family {
	return slices.DeleteFunc([]subnet.Family{subnet.IPv4, subnet.IPv6}, func(f subnet.Family) bool { return !n.Networks.Has(f) })
}

// MTU returns what is left of the underlay's MTU in one family after overhead
// bytes of headers. A configured MTU other than zero lowers the underlay's.
func (n Node) MTU(outer subnet.Family, configured, overhead int) (int, error) {
	if !n.Underlay[outer].Valid() {
		return 0, fmt.Errorf("the node has no %[1]s address to reach its peers from; add one, name its interface with --iface, or set Enable%[1]s to false", outer)
	}
	mtu := n.Underlay[outer].MTU
	if configured != 0 {
		mtu = min(mtu, configured)
	}
	for _, inner := range n.Families() {
		if mtu-overhead < inner.MinMTU() {
			return 0, fmt.Errorf("an MTU of %d less %d bytes of headers is below the %d that %s needs; raise the MTU of %s, or Backend.MTU",
				mtu, overhead, inner.MinMTU(), inner, n.Underlay[outer].Interface)
		}
	}
	return mtu - overhead, nil
}

// PlainMTU returns the pods' MTU where each family travels as it is.
func (n Node) PlainMTU() (int, error) {
	smallest := math.MaxInt
	for _, family := range n.Families() {
		mtu, err := n.MTU(family, 0, 0)
		if err != nil {
			return 0, err
		}
		smallest = min(smallest, mtu)
	}
	return smallest, nil
}

// TunnelAddress returns the address that a tunnel device holds: the first of
// the node's subnet, so that replies to the node itself come back through the tunnel.
func (n Node) TunnelAddress(family subnet.Family) netip.Prefix {
	return subnet.Host(n.Subnets[family].Addr())
}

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

// DirectRoute returns the route to a peer that is on one of the node's links.
func (n Node) DirectRoute(peer subnet.Endpoint) (kernel.Route, error) {
	link, found := n.Segments.Find(peer.PublicIP)
	if !found {
		return kernel.Route{}, fmt.Errorf("its address %s is not on any of this node's links", peer.PublicIP)
	}
	return kernel.Route{Dst: peer.Subnet, Via: peer.PublicIP, Link: link}, nil
}

// PublicIP returns the address that a peer published in one family.
func PublicIP(peer subnet.Lease, family subnet.Family) (netip.Addr, error) {
	addr := peer.Endpoints[family].PublicIP
	if !addr.IsValid() {
		return addr, fmt.Errorf("it publishes no %s address; see its agent's log", family)
	}
	return addr, nil
}

// RefuseChange is the error for a setting under Backend that differs from the
// one that the running network uses.
func RefuseChange(key, running, configured string) error {
	return fmt.Errorf("the key Backend.%s is %s, but the running network uses %s, so this node is left as it is; set it back, or pass --allow-backend-change to change it on every node",
		key, configured, running)
}
