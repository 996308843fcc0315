package kernel

import (
	"net/netip"

	"github.com/vishvananda/netlink"
)

// Host is what others have configured on the node: the facts that plans start
// from. A Host never changes; a later reading is a new Host.
type Host struct {
	// Interfaces is in the order of their indexes.
	Interfaces []Interface
	// Routes holds the unicast routes of the main table that lead outside the pod networks.
	Routes []Route
}

// An Interface is a link as it was found.
type Interface struct {
	Name  string
	Index int
	MTU   int
	// Addresses holds the usable addresses that are not link-local, primary ones first.
	Addresses []netip.Prefix
	// Link has the rest of the link's settings.
	Link netlink.Link
}

// Interface finds an interface by name.
func (h *Host) Interface(name string) (Interface, bool) {
	for _, candidate := range h.Interfaces {
		if candidate.Name == name {
			return candidate, true
		}
	}
	return Interface{}, false
}
