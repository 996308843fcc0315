package enforcer

import (
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
)

// ifaTargetNetNSID is IFA_TARGET_NETNSID, which x/sys lacks.
const ifaTargetNetNSID = 10

// inspect asks the kernel about the far end of a veth pair. Naming the pod's
// namespace by its ID needs neither a path to it nor the right to enter it.
func (p *port) inspect(veth *netlink.LinkAttrs) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer socket.Close()
	// Without this, the kernel ignores the attributes of a dump.
	if err := unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		return err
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
		return err
	}
	for _, link := range links {
		copy(p.MAC[:], attribute(link[unix.SizeofIfInfomsg:], unix.IFLA_ADDRESS))
	}

	addressHeader := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	addressHeader.Index = uint32(veth.ParentIndex)
	addresses, err := ask(unix.RTM_GETADDR, unix.NLM_F_DUMP, unix.RTM_NEWADDR, addressHeader, ifaTargetNetNSID)
	for _, address := range addresses {
		p.Addresses = append(p.Addresses, kernel.Addr(attribute(address[unix.SizeofIfAddrmsg:], unix.IFA_ADDRESS)))
	}
	return err
}

// attribute follows a path through nested netlink attributes. It returns nil if that leads nowhere.
func attribute(data []byte, path ...uint16) []byte {
	for _, wanted := range path {
		attributes, _ := nl.ParseRouteAttr(data)
		data = nil
		for _, found := range attributes {
			if found.Attr.Type&nl.NLA_TYPE_MASK == wanted {
				data = found.Value
			}
		}
	}
	return data
}
