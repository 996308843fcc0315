package endpoints

import (
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
)

// readPeer asks the kernel about the far end of a veth pair. Naming the pod's
// namespace by its ID needs neither a path to it nor the right to enter it.
func readPeer(veth *netlink.LinkAttrs) (mac net.HardwareAddr, addresses []netip.Prefix, err error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, nil, err
	}
	defer socket.Close()
	// Without this, the kernel ignores the attributes of a dump.
	if err := unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		return nil, nil, err
	}
	ask := func(kind, flags, answer int, header nl.NetlinkRequestData, target int) ([][]byte, error) {
		request := nl.NewNetlinkRequest(kind, flags)
		request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
		request.AddData(header)
		request.AddData(nl.NewRtAttr(target, nl.Uint32Attr(uint32(veth.NetNsID))))
		return request.Execute(unix.NETLINK_ROUTE, uint16(answer))
	}

	linkHeader := nl.NewIfInfomsg(unix.AF_UNSPEC)
	linkHeader.Index = int32(veth.ParentIndex)
	links, err := ask(unix.RTM_GETLINK, 0, unix.RTM_NEWLINK, linkHeader, unix.IFLA_TARGET_NETNSID)
	if err != nil {
		return nil, nil, err
	}
	for _, link := range links {
		mac = attribute(link[unix.SizeofIfInfomsg:], unix.IFLA_ADDRESS)
	}

	addressHeader := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	addressHeader.Index = uint32(veth.ParentIndex)
	messages, err := kernel.Dump(func() ([][]byte, error) {
		return ask(unix.RTM_GETADDR, unix.NLM_F_DUMP, unix.RTM_NEWADDR, addressHeader, unix.IFA_TARGET_NETNSID)
	})
	for _, message := range messages {
		addr := kernel.Addr(attribute(message[unix.SizeofIfAddrmsg:], unix.IFA_ADDRESS))
		addresses = append(addresses, netip.PrefixFrom(addr, int(nl.DeserializeIfAddrmsg(message).Prefixlen)))
	}
	return mac, addresses, err
}

// attribute returns the value of a netlink attribute, or nil.
func attribute(data []byte, kind uint16) []byte {
	attributes, _ := nl.ParseRouteAttr(data)
	for _, found := range attributes {
		if found.Attr.Type == kind {
			return found.Value
		}
	}
	return nil
}
