package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/subnet"
)

type routeKey struct {
	dst    netip.Prefix
	metric int
}

func (r Route) key() routeKey { return routeKey{r.Dst, r.Metric} }

// defaultMetric is what the kernel gives a route that names none, by family.
var defaultMetric = [2]int{subnet.IPv4: 0, subnet.IPv6: 1024}

var routeTypes = [...]int{Unicast: unix.RTN_UNICAST, Unreachable: unix.RTN_UNREACHABLE, Blackhole: unix.RTN_BLACKHOLE}

var addressFamilies = [2]int{subnet.IPv4: unix.AF_INET, subnet.IPv6: unix.AF_INET6}

// viaPeersDevice reports whether a route is laid out as VXLAN's are.
func (r Route) viaPeersDevice() bool { return r.OnLink && r.Via == r.Dst.Addr() }

// ownsRoute reports whether a route has twill's mark.
func (k *Kernel) ownsRoute(r Route) bool { return k.devices.planned && !r.foreign }

// describesHost reports whether a route belongs in Host.Routes.
func (k *Kernel) describesHost(r Route) bool {
	connected := !r.Via.IsValid() && r.Link != "" && r.Dst.Addr().IsGlobalUnicast()
	switch {
	case r.Type != Unicast || !r.foreign:
		return false
	case IsOverlay(r.Link):
		return r.Link == PodBridge && (connected && !r.Dst.IsSingleIP() || r.Via.IsValid() && r.Dst.Bits() > 0)
	case r.Dst.Bits() == 0:
		return true
	case subnet.Covers(k.podSubnets[subnet.FamilyOf(r.Dst.Addr())], r.Dst):
		return false
	case k.listed.Covers(r.Dst):
		_, planned := k.routes.want[r.key()]
		return !planned
	default:
		// Other programs may have any number of routes with no gateway: see OnLink.
		return connected && (r.protocol == unix.RTPROT_KERNEL || r.protocol == unix.RTPROT_RA)
	}
}

// A foundRoute is a route from netlink, whose link is not yet named.
type foundRoute struct {
	Route
	linkIndex int
}

func routeFrom(found *netlink.Route) foundRoute {
	r := foundRoute{linkIndex: found.LinkIndex, Route: Route{
		Dst: Prefix(found.Dst), Via: Addr(found.Gw), OnLink: found.Flags&unix.RTNH_F_ONLINK != 0, Metric: found.Priority,
	}}
	if found.Protocol != OwnProtocol() {
		r.foreign, r.protocol = true, uint8(found.Protocol)
	}
	if via, ok := found.Via.(*netlink.Via); ok {
		r.Via = Addr(via.Addr)
	}
	if r.Metric == defaultMetric[subnet.FamilyOf(r.Dst.Addr())] {
		r.Metric = 0
	}
	if len(found.MultiPath) > 0 && r.Dst.Bits() == 0 {
		r.linkIndex, r.Via = found.MultiPath[0].LinkIndex, Addr(found.MultiPath[0].Gw)
	}
	switch found.Type {
	case unix.RTN_UNICAST:
	case unix.RTN_UNREACHABLE:
		r.Type, r.linkIndex = Unreachable, 0 // IPv6 puts such routes on lo.
	default:
		r.Type, r.linkIndex = Blackhole, 0
	}
	return r
}

// unknownLink stands for a link that came after the last reading.
const unknownLink = "(new)"

func (k *Kernel) named(found foundRoute) Route {
	if found.linkIndex != 0 {
		found.Link = cmp.Or(k.names[found.linkIndex], unknownLink)
	}
	return found.Route
}

func (k *Kernel) readRoutes(countAsRepair bool) error {
	var hostRoutes []Route
	err := k.routes.observe(countAsRepair, func(visit func(Route)) error {
		each := func(found netlink.Route) bool {
			r := k.named(routeFrom(&found))
			if visit(r); k.describesHost(r) {
				hostRoutes = append(hostRoutes, r)
			}
			return true
		}
		return errors.Join(
			k.netlink.RouteListFilteredIter(unix.AF_INET, &netlink.Route{}, 0, each),
			k.netlink.RouteListFilteredIter(unix.AF_INET6, &netlink.Route{}, 0, each))
	})
	if err != nil {
		return err
	}
	if !slices.Equal(hostRoutes, k.host.Routes) {
		k.host = &Host{Interfaces: k.host.Interfaces, Routes: hostRoutes, OnLink: k.host.OnLink}
	}
	return nil
}

// ReadOwnRoutes asks the kernel for the routes of twill's that lead out of a host's interfaces.
func ReadOwnRoutes(host *Host) ([]Route, error) {
	return Dump(func() (routes []Route, err error) {
		err = netlink.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{Protocol: OwnProtocol()}, netlink.RT_FILTER_PROTOCOL, func(found netlink.Route) bool {
			r := routeFrom(&found)
			if link, known := host.byIndex(r.linkIndex); known {
				r.Link = link.Name
				routes = append(routes, r.Route)
			}
			return true
		})
		return routes, err
	})
}

func (k *Kernel) netlinkRoute(r Route) (*netlink.Route, error) {
	request := &netlink.Route{Dst: IPNet(r.Dst), Type: routeTypes[r.Type], Priority: r.Metric, Protocol: OwnProtocol()}
	if r.foreign {
		request.Protocol = netlink.RouteProtocol(r.protocol)
	}
	if r.OnLink {
		request.Flags = unix.RTNH_F_ONLINK
	}
	switch {
	case !r.Via.IsValid():
		if r.Type == Unicast && r.Dst.Addr().Is4() {
			request.Scope = netlink.SCOPE_LINK
		}
	case r.Via.Is4() == r.Dst.Addr().Is4():
		request.Gw = r.Via.AsSlice()
	default:
		request.Via = &netlink.Via{AddrFamily: addressFamilies[subnet.FamilyOf(r.Via)], Addr: r.Via.AsSlice()}
	}
	var err error
	if r.Link != "" {
		request.LinkIndex, err = k.linkIndex(r.Link)
	}
	return request, err
}

func (k *Kernel) putRoute(r Route) error {
	request, err := k.netlinkRoute(r)
	if err != nil {
		return err
	}
	if len(k.routes.want) > crowdedTable && r.Dst.Addr().Is4() && r.viaPeersDevice() {
		request.Scope = spreadScope(r.Dst)
	}
	err = k.netlink.RouteReplace(request)
	if errors.Is(err, unix.EINVAL) && r.OnLink && r.Via.Is6() {
		return k.moveOnLink(request)
	}
	// IPv4 says this when our route is there, but behind another with its key.
	if shadow, present := k.routes.held(r.key()); present && errors.Is(err, unix.EEXIST) {
		return k.removeRoute(shadow)
	}
	return err
}

// moveOnLink writes an IPv6 route whose gateway is routed by another link, as by the
// route that it replaces. Many kernels refuse that in spite of onlink, so the gateway
// has a route of its own meanwhile.
func (k *Kernel) moveOnLink(request *netlink.Route) error {
	gateway := &netlink.Route{Dst: netlink.NewIPNet(request.Gw), LinkIndex: request.LinkIndex, Protocol: OwnProtocol()}
	if err := k.netlink.RouteReplace(gateway); err != nil {
		return err
	}
	return errors.Join(k.netlink.RouteReplace(request), k.netlink.RouteDel(gateway))
}

// crowdedTable is the number of routes past which spreadScope is worth its oddity.
const crowdedTable = 1024

// spreadScope returns one of 128 scopes between "global" and "site".
//
// IPv4 hashes next hops without their gateways, so it compares each new route
// with every other on its device. The scope is the one part of that hash that
// neither keys a route nor changes what it does. It is only for VXLAN's layout,
// which Flannel writes anew when it is put back: it could not delete such a route.
func spreadScope(dst netip.Prefix) netlink.Scope {
	return netlink.Scope(crc32.ChecksumIEEE(dst.Addr().AsSlice()) % 128)
}

func (k *Kernel) removeRoute(r Route) error {
	request, err := k.netlinkRoute(r)
	if err == nil {
		request.Scope = netlink.SCOPE_NOWHERE // Matches any scope.
		err = k.netlink.RouteDel(request)
	}
	return ignoreGone(err)
}

// RouteTo asks the kernel which interface and source address it would use to
// reach dst. It sends nothing.
func (k *Kernel) RouteTo(dst netip.Addr) (link string, source netip.Addr, err error) {
	routes, err := k.netlink.RouteGet(dst.AsSlice())
	if err != nil {
		return "", source, fmt.Errorf("no route to %s: %w", dst, err)
	}
	return k.names[routes[0].LinkIndex], Addr(routes[0].Src), nil
}
