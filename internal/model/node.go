package model

import (
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"

	"twill/internal/linux/kernel"
	"twill/subnet"
)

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
	Underlay [2]Underlay
	Segments Segments
	// OnLink answers for the addresses that are in none of the Segments.
	OnLink *kernel.OnLink
	// Annotations are the node's own settings from the store.
	Annotations map[string]string
}

// Equal reports whether two situations are the same.
func (n Node) Equal(other Node) bool {
	return n.Name == other.Name && n.Subnets == other.Subnets && n.Underlay == other.Underlay && slices.Equal(n.Networks, other.Networks) &&
		slices.Equal(n.Segments, other.Segments) && n.OnLink == other.OnLink && maps.Equal(n.Annotations, other.Annotations)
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

// LinkTo returns the interface that reaches addr with no router between.
func (n Node) LinkTo(addr netip.Addr) (name string, found bool) {
	if name, found = n.Segments.Find(addr); found {
		return name, true
	}
	return n.OnLink.Find(addr)
}

// DirectRoute returns the route to a peer that is on one of the node's links.
func (n Node) DirectRoute(peer subnet.Endpoint) (kernel.Route, error) {
	link, found := n.LinkTo(peer.PublicIP)
	if !found {
		return kernel.Route{}, fmt.Errorf("its address %s is not on any of this node's links", peer.PublicIP)
	}
	return kernel.Route{Dst: peer.Subnet, Via: peer.PublicIP, Link: link}, nil
}
