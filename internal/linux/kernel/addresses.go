package kernel

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// AddressesOf lists the addresses of one link. The library would fetch all of the
// node's, which in IPVS mode are one for each Service. The kernel picks them out
// from Linux 4.20 on, on a socket with strict checking.
func AddressesOf(index int, attributes ...*nl.RtAttr) ([]netip.Prefix, error) {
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
	messages, err := Dump(func() ([][]byte, error) { return request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWADDR) })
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
		if addr := Addr(own.Value); addr.IsValid() && header.Index == filter.Index {
			addresses = append(addresses, netip.PrefixFrom(addr, int(header.Prefixlen)))
		}
	}
	return addresses, nil
}

// Addresses lists the addresses of a link, or of all if it is nil.
func Addresses(handle *netlink.Handle, link netlink.Link) ([]netip.Prefix, error) {
	found, err := Dump(func() ([]netlink.Addr, error) { return handle.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	prefixes := make([]netip.Prefix, len(found))
	for i, address := range found {
		prefixes[i] = Prefix(address.IPNet)
	}
	return prefixes, nil
}

// Readdress takes the old addresses from a link and gives it the gateway's.
// Others may be doing the same at the same time.
func Readdress(node *netlink.Handle, link netlink.Link, old []netip.Prefix, gateway netip.Prefix) error {
	name := link.Attrs().Name
	// The old go first: IPv4 would take along a new address in the same subnet.
	for _, address := range old {
		if err := node.AddrDel(link, &netlink.Addr{IPNet: IPNet(address)}); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return fmt.Errorf("remove %s from %s: %w", address, name, err)
		}
	}
	address := &netlink.Addr{IPNet: IPNet(gateway)}
	if gateway.Addr().Is6() {
		address.Flags = unix.IFA_F_NODAD
	}
	if err := node.AddrAdd(link, address); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add %s to %s: %w", gateway, name, err)
	}
	return nil
}
