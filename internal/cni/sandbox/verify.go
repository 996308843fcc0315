package sandbox

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"twill/internal/cni"
	"twill/internal/linux/kernel"
)

// Verify compares the pod's interface with the result of its ADD: its kind, its
// MAC, its addresses and the routes. It returns the interface. The MTU is left
// out, because the reference tuning plugin changes it without saying so.
func (s *Sandbox) Verify(call *cni.Call, kind string) (netlink.Link, error) {
	reported, addresses := call.PodInterface(call.Previous)
	if reported == nil {
		return nil, cni.Invalid("prevResult", "holds no interface %s of the pod", call.IfName)
	}
	link, err := s.Link(call.IfName)
	if err != nil {
		return nil, err
	}
	if err := VerifyLink(link, kind, reported.Mac); err != nil {
		return nil, fmt.Errorf("in the pod: %w", err)
	}
	if len(addresses) == 0 {
		return link, nil
	}
	if err := VerifyUp(link); err != nil {
		return nil, fmt.Errorf("in the pod: %w", err)
	}
	if err := VerifyAddresses(s.Handle, link, Prefixes(addresses)); err != nil {
		return nil, fmt.Errorf("in the pod: %w", err)
	}
	for _, wanted := range call.Previous.Routes {
		route := kernelRoute(wanted, nil)
		// The next hop may be any interface's, if a chain made several.
		gateways := []net.IP{NextHop(wanted, addresses), NextHop(wanted, call.Previous.IPs)}
		found, err := kernel.Dump(func() ([]netlink.Route, error) {
			return s.RouteListFiltered(netlink.FAMILY_ALL, route, netlink.RT_FILTER_DST|netlink.RT_FILTER_TABLE)
		})
		if err != nil {
			return nil, fmt.Errorf("list the pod's routes: %w", err)
		}
		// A route with several next hops, or through another interface, is another plugin's to check.
		matches := func(r netlink.Route) bool {
			return r.LinkIndex != link.Attrs().Index || slices.ContainsFunc(gateways, r.Gw.Equal)
		}
		if !slices.ContainsFunc(found, matches) {
			return nil, fmt.Errorf("the pod has no route to %s via %s", route.Dst, gateways[0])
		}
	}
	return link, nil
}

// VerifyLink checks a link's kind and, unless mac is empty, its MAC.
func VerifyLink(link netlink.Link, kind, mac string) error {
	attrs := link.Attrs()
	switch {
	case link.Type() != kind:
		return fmt.Errorf("%s is a %s, not a %s", attrs.Name, link.Type(), kind)
	case mac != "" && !strings.EqualFold(mac, attrs.HardwareAddr.String()):
		return fmt.Errorf("%s has the MAC %s, not %s", attrs.Name, attrs.HardwareAddr, mac)
	}
	return nil
}

// VerifyUp checks that a link is up.
func VerifyUp(link netlink.Link) error {
	if !kernel.IsUp(link) {
		return fmt.Errorf("%s is down", link.Attrs().Name)
	}
	return nil
}

// VerifyAddresses checks that a link has each address.
func VerifyAddresses(handle *netlink.Handle, link netlink.Link, wanted []netip.Prefix) error {
	held, err := kernel.Addresses(handle, link)
	if err != nil {
		return err
	}
	for _, address := range wanted {
		if !slices.Contains(held, address) {
			return fmt.Errorf("%s lacks the address %s", link.Attrs().Name, address)
		}
	}
	return nil
}
