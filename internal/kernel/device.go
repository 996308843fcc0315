package kernel

import (
	"net/netip"

	"github.com/vishvananda/netlink"
)

// A Device is a planned link. It is kept up, with these settings. A link that
// already has its name is adopted if its Kind fits, and replaced otherwise.
type Device struct {
	Name string
	Kind Kind
	MTU  int
	// MAC is zero where the kernel may choose.
	MAC MAC
	// Addresses are all the device's addresses, besides link-local ones.
	Addresses []netip.Prefix
}

// Kind is a type of device, with the settings that only its creation can set.
// Each backend brings its own.
type Kind interface {
	// Template describes the device to netlink. It returns nil for a device
	// that its backend creates, such as a tun.
	Template(attrs netlink.LinkAttrs) netlink.Link
	// Mismatch says how an existing link differs, or returns "" if it fits.
	Mismatch(existing netlink.Link) string
}
