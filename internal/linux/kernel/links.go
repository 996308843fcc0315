package kernel

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// MaxVethMTU is the most that a veth or a bridge takes. The loopback device has one more.
const MaxVethMTU = 65535

// Netlink opens netlink in the calling thread's namespace.
func Netlink() (*netlink.Handle, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	return handle, nil
}

// FindLink returns the link of this name, or nil.
func FindLink(handle *netlink.Handle, name string) (netlink.Link, error) {
	link, err := handle.LinkByName(name)
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look up interface %s: %w", name, err)
	}
	return link, nil
}

// DeleteLink deletes a link, unless its namespace has just taken it along.
func DeleteLink(handle *netlink.Handle, link netlink.Link) error {
	if err := handle.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete interface %s: %w", link.Attrs().Name, err)
	}
	return nil
}

// IsUp reports whether a link is administratively up.
func IsUp(link netlink.Link) bool { return link.Attrs().Flags&net.FlagUp != 0 }

// RoutesTo reports whether the node sends to an address by the link with this index.
func RoutesTo(addr netip.Addr, link int) bool {
	routes, err := netlink.RouteGet(addr.AsSlice())
	return err == nil && routes[0].LinkIndex == link
}
