package bridge

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
)

// scanAddresses finds the addresses of the pods that another plugin attached, by asking
// the kernel what is behind each veth. It is not complete if some port of the
// bridge shows no address: that may be a virtual machine, which hides its own,
// or a pod that is still being attached.
func scanAddresses(node *netlink.Handle, bridge *netlink.Bridge) (inUse map[netip.Addr]bool, complete bool, err error) {
	links, err := kernel.Dump(node.LinkList)
	if err != nil {
		return nil, false, fmt.Errorf("list the node's interfaces: %w", err)
	}
	inUse = map[netip.Addr]bool{}
	for _, link := range links {
		if cnistate.IsHostVeth(link.Attrs().Name) {
			continue
		}
		// Any veth counts: an earlier configuration may have named another bridge.
		addresses := addressesBehind(link)
		if len(addresses) == 0 && link.Attrs().MasterIndex == bridge.Index {
			return nil, false, nil
		}
		for _, addr := range addresses {
			inUse[addr] = true
		}
	}
	// A pod that is not on the bridge, such as one of ptp's, has a route of its own.
	routes, err := kernel.Dump(func() ([]netlink.Route, error) { return node.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, false, fmt.Errorf("list the node's routes: %w", err)
	}
	for _, route := range routes {
		if destination := kernel.Prefix(route.Dst); destination.IsSingleIP() {
			inUse[destination.Addr()] = true
		}
	}
	return inUse, true, nil
}

// addressesBehind returns the global addresses of a veth's peer in another
// namespace, or none if the kernel will not tell.
func addressesBehind(port netlink.Link) (addresses []netip.Addr) {
	attrs := port.Attrs()
	if port.Type() != "veth" || attrs.NetNsID < 0 {
		return nil
	}
	// The node knows the peer's namespace only by a number.
	held, _ := kernel.AddressesOf(attrs.ParentIndex, nl.NewRtAttr(unix.IFA_TARGET_NETNSID, nl.Uint32Attr(uint32(attrs.NetNsID))))
	for _, address := range held {
		if address.Addr().IsGlobalUnicast() {
			addresses = append(addresses, address.Addr())
		}
	}
	return addresses
}
