package sandbox

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
)

// Node opens netlink in the node's own namespace.
func Node() (*netlink.Handle, error) {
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

// Dump repeats a netlink dump until no concurrent change interrupts it.
func Dump[T any](list func() (T, error)) (found T, err error) {
	const attempts = 100
	for range attempts {
		if found, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return found, err
}

// IsUp reports whether a link is administratively up.
func IsUp(link netlink.Link) bool { return link.Attrs().Flags&net.FlagUp != 0 }

// Addresses lists the addresses of a link, or of all if it is nil.
func Addresses(handle *netlink.Handle, link netlink.Link) ([]netip.Prefix, error) {
	found, err := Dump(func() ([]netlink.Addr, error) { return handle.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	prefixes := make([]netip.Prefix, len(found))
	for i, address := range found {
		prefixes[i] = kernel.Prefix(address.IPNet)
	}
	return prefixes, nil
}
