package kernel

import (
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Host is what others have configured on the node: the facts that plans start
// from. A Host never changes; a later reading is a new Host.
type Host struct {
	// Interfaces is in the order of their indexes. Pods' veths are left out.
	Interfaces []Interface
	// Routes holds the main table's default routes, its routes to the ranges of
	// the node's own addresses, and others' routes into the ranges given to
	// ListRoutesInto. Of the overlay's, it has only the pod bridge's routes to
	// the ranges on it, whatever the node's lease is, and those through a pod.
	Routes []Route
	OnLink *OnLink
}

// An Interface is a link as it was found.
type Interface struct {
	Name  string
	Index int
	MTU   int
	Up    bool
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

// PodBridge is the bridge that the plugin puts pods on, unless told otherwise.
const PodBridge = "cni0"

// IsOverlay reports whether a link carries pods' traffic alone, and so cannot
// be the way to other nodes.
func IsOverlay(link string) bool { return strings.HasPrefix(link, "flannel") || link == PodBridge }

// linkState is what matters of a link's settings that can change.
type linkState struct {
	name, alias string
	mtu         int
	mac         MAC
	up          bool
}

func stateOf(link netlink.Link) linkState {
	attrs := link.Attrs()
	return linkState{attrs.Name, attrs.Alias, attrs.MTU, macOf(attrs.HardwareAddr), attrs.Flags&net.FlagUp != 0}
}

// usable reports whether an address can be the node's, now and for long.
func usable(addr netip.Addr, flags int) bool {
	const unfit = unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED | unix.IFA_F_TEMPORARY
	// In IPv4 the flag for "temporary" means "secondary".
	return addr.IsGlobalUnicast() && (addr.Is4() || flags&unfit == 0)
}

func (h *Host) byIndex(index int) (Interface, bool) {
	if i := slices.IndexFunc(h.Interfaces, func(i Interface) bool { return i.Index == index }); i >= 0 {
		return h.Interfaces[i], true
	}
	return Interface{}, false
}

func (k *Kernel) readLinks(bool) error {
	links, err := k.netlink.LinkList()
	if err != nil {
		return err
	}
	addrs, err := k.netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	addresses := map[int][]netip.Prefix{}
	for _, addr := range addrs {
		if prefix := Prefix(addr.IPNet); usable(prefix.Addr(), addr.Flags) {
			addresses[addr.LinkIndex] = append(addresses[addr.LinkIndex], prefix)
		}
	}
	host := &Host{Routes: k.host.Routes, OnLink: k.host.OnLink}
	k.names = make(map[int]string, len(links))
	for _, link := range links {
		index, state := link.Attrs().Index, stateOf(link)
		k.names[index] = state.name
		if link.Type() != "veth" || len(addresses[index]) > 0 {
			host.Interfaces = append(host.Interfaces, Interface{
				Name: state.name, Index: index, MTU: state.mtu, Up: state.up, Addresses: addresses[index], Link: link,
			})
		}
	}
	slices.SortFunc(host.Interfaces, func(a, b Interface) int { return a.Index - b.Index })
	k.host = host
	return nil
}
