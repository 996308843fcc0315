package bridge

import (
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/cni/sandbox"
	"twill/internal/linux/kernel"
)

// addressesOf lists the addresses of one link. The library would fetch all of the
// node's, which in IPVS mode are one for each Service. The kernel picks them out
// from Linux 4.20 on, on a socket with strict checking.
func addressesOf(index int, attributes ...*nl.RtAttr) ([]netip.Prefix, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	// An older kernel lists more, which does no harm unless it passes over an attribute.
	if err := unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil && len(attributes) > 0 {
		return nil, err
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETADDR, unix.NLM_F_DUMP)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
	filter := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	filter.Index = uint32(index)
	request.AddData(filter)
	for _, attribute := range attributes {
		request.AddData(attribute)
	}
	messages, err := sandbox.Dump(func() ([][]byte, error) { return request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR) })
	if err != nil {
		return nil, err
	}
	var addresses []netip.Prefix
	for _, message := range messages {
		header := nl.DeserializeIfAddrmsg(message)
		found, err := nl.ParseRouteAttrAsMap(message[header.Len():])
		if err != nil {
			return nil, err
		}
		// Where there are both, IFA_ADDRESS may be the other end's.
		own, present := found[unix.IFA_LOCAL]
		if !present {
			own = found[unix.IFA_ADDRESS]
		}
		if addr := kernel.Addr(own.Value); addr.IsValid() && header.Index == filter.Index {
			addresses = append(addresses, netip.PrefixFrom(addr, int(header.Prefixlen)))
		}
	}
	return addresses, nil
}
