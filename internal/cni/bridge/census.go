package bridge

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/cni/attachment"
	"twill/internal/cni/sandbox"
	"twill/internal/kernel"
)

// census finds the addresses of the pods that another plugin put on a bridge,
// by asking the kernel what is behind each of its ports. It is not complete if
// some port shows no address: that may be a virtual machine, which hides its
// own, or a pod that is still being attached.
func census(node *netlink.Handle, bridge *netlink.Bridge) (inUse map[netip.Addr]bool, complete bool, err error) {
	links, err := sandbox.Dump(node.LinkList)
	if err != nil {
		return nil, false, fmt.Errorf("list the node's interfaces: %w", err)
	}
	inUse = map[netip.Addr]bool{}
	for _, link := range links {
		port := link.Attrs()
		if port.MasterIndex != bridge.Index || attachment.IsHostVeth(port.Name) {
			continue
		}
		if link.Type() != "veth" || port.NetNsID < 0 {
			return nil, false, nil
		}
		addresses := addressesBehind(port)
		if len(addresses) == 0 {
			return nil, false, nil
		}
		for _, addr := range addresses {
			inUse[addr] = true
		}
	}
	// A pod that is not on the bridge, such as one of ptp's, has a route of its own.
	routes, err := sandbox.Dump(func() ([]netlink.Route, error) { return node.RouteList(nil, netlink.FAMILY_ALL) })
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

// addressesBehind returns the global addresses of a veth's peer, or none if the
// kernel will not tell. The node knows the peer's namespace only by a number,
// which netlink takes from Linux 4.20 on, on a socket with strict checking.
func addressesBehind(port *netlink.LinkAttrs) []netip.Addr {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return nil
	}
	defer socket.Close()
	if unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1) != nil {
		return nil
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETADDR, unix.NLM_F_DUMP)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
	request.AddData(nl.NewIfAddrmsg(unix.AF_UNSPEC))
	request.AddData(nl.NewRtAttr(unix.IFA_TARGET_NETNSID, nl.Uint32Attr(uint32(port.NetNsID))))
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR)
	if err != nil {
		return nil
	}
	var addresses []netip.Addr
	for _, message := range messages {
		header := nl.DeserializeIfAddrmsg(message)
		attributes, err := nl.ParseRouteAttrAsMap(message[header.Len():])
		if err != nil {
			return nil
		}
		addr := kernel.Addr(attributes[unix.IFA_ADDRESS].Value)
		if int(header.Index) == port.ParentIndex && addr.IsGlobalUnicast() {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}
