package backend

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"twill/internal/kernel"
	"twill/subnet"
)

// ErrOffLink says that a peer cannot be reached without a router.
var ErrOffLink = errors.New("not on any of this node's links")

// Equal reports whether two situations are the same.
func (n Node) Equal(other Node) bool {
	return n.Name == other.Name && n.Subnets == other.Subnets && n.Underlay == other.Underlay && slices.Equal(n.Networks, other.Networks) &&
		slices.Equal(n.Segments, other.Segments) && maps.Equal(n.Annotations, other.Annotations)
}

// Families returns the families in use.
func (n Node) Families() []subnet.Family {
	return slices.DeleteFunc([]subnet.Family{subnet.IPv4, subnet.IPv6}, func(f subnet.Family) bool { return !n.Networks.Has(f) })
}

// Require returns an error unless the node has an underlay in the family.
func (n Node) Require(family subnet.Family) error {
	if n.Underlay[family].Valid() {
		return nil
	}
	return fmt.Errorf("the node has no %[1]s address to reach its peers from; add one, name its interface with --iface, or set Enable%[1]s to false", family)
}

// MTU returns what is left of the underlay's MTU in one family after overhead
// bytes of headers. A configured MTU other than zero lowers the underlay's.
func (n Node) MTU(outer subnet.Family, configured, overhead int) (int, error) {
	if err := n.Require(outer); err != nil {
		return 0, err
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

// TunnelAddress returns the address that a tunnel device holds: the first of
// the node's subnet, so that replies to the node itself come back through the tunnel.
func (n Node) TunnelAddress(family subnet.Family) netip.Prefix {
	return subnet.Host(n.Subnets[family].Addr())
}

// DirectRoute returns the route to a peer that is on one of the node's links,
// or else ErrOffLink.
func (n Node) DirectRoute(peer subnet.Endpoint) (kernel.Route, error) {
	link, found := n.Segments.Find(peer.PublicIP)
	if !found {
		return kernel.Route{}, fmt.Errorf("its address %s is %w", peer.PublicIP, ErrOffLink)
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
