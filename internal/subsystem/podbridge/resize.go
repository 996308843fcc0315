package podbridge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cnistate"
	"twill/internal/finding"
	"twill/internal/linux/kernel"
)

// A resize is one look at the bridge and every pod on it.
type resize struct {
	target  mtuTarget
	ours    []int
	sockets podSockets
}

// run returns what it could not do for some pods apart from what is worth another try.
func (r resize) run(ctx context.Context) (missed, err error) {
	node, err := kernel.Netlink()
	if err != nil {
		return nil, err
	}
	defer node.Close()
	bridge, ports, err := bridgeAndPorts()
	if r.sockets.keepOnly(ports); bridge == nil {
		return nil, err
	}
	records, err := cnistate.Attachments()
	if err != nil {
		return nil, err
	}
	recordOf := map[int]cnistate.Attachment{}
	for _, record := range records {
		recordOf[record.HostIndex] = record
	}

	var pods []podLink
	var names []string
	var cause error
	bridgeIsFixed := false
	for _, port := range ports {
		attrs := port.Attrs()
		record := recordOf[attrs.Index]
		bridgeIsFixed = bridgeIsFixed || record.FixedMTU && attrs.MTU == bridge.Attrs().MTU
		// A port with no carrier is still being attached, and changes again when that is done.
		if record.FixedMTU || !slices.Contains(r.ours, attrs.MTU) || attrs.NetNsID < 0 || attrs.RawFlags&unix.IFF_LOWER_UP == 0 {
			continue
		}
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		if r.sockets.settled(port, r.target) {
			continue
		}
		if link, err := r.sockets.link(port, r.target); err == nil {
			pods = append(pods, link)
		} else if attrs.MTU != r.target.link || r.target.route != 0 {
			names, cause = append(names, podName(record, port)), cmp.Or(cause, err)
		}
	}
	if cause != nil {
		missed = fmt.Errorf("%s cannot follow the new MTU (%w); restart them, or correct that and restart the agent", finding.Some(names), cause)
	}
	if bridgeIsFixed {
		bridge = nil
	}
	return missed, r.apply(node, bridge, pods)
}

// apply goes in such an order that no link sends more than the next one takes. A veth
// and a bridge drop such a packet in silence. Bridge is nil if it is to stay as it is.
func (r resize) apply(node *netlink.Handle, bridge netlink.Link, pods []podLink) error {
	var errs []error
	set := func(handle *netlink.Handle, link netlink.Link, raise bool) {
		if link == nil {
			return
		}
		if mtu := link.Attrs().MTU; mtu != r.target.link && raise == (mtu < r.target.link) && slices.Contains(r.ours, mtu) {
			if err := handle.LinkSetMTU(link, r.target.link); err != nil && !errors.Is(err, unix.ENODEV) {
				errs = append(errs, fmt.Errorf("set the MTU of %s to %d: %w", link.Attrs().Name, r.target.link, err))
			}
		}
	}
	set(node, bridge, false)
	for _, p := range pods {
		set(node, p.port, true)
	}
	for _, p := range pods {
		// A limit comes before the link grows, and goes after it has shrunk.
		set(p.pod, p.inner, false)
		errs = append(errs, r.limitRoutes(p))
		set(p.pod, p.inner, true)
	}
	for _, p := range pods {
		set(node, p.port, false)
	}
	set(node, bridge, true)
	return errors.Join(errs...)
}

// limitRoutes gives the target's limit, or none, to the pod's routes through its gateway.
func (r resize) limitRoutes(p podLink) error {
	// An interface that is smaller by the pod's own choice needs no limit.
	if !slices.Contains(r.ours, p.inner.Attrs().MTU) {
		return nil
	}
	routes, err := kernel.Dump(func() ([]netlink.Route, error) { return p.pod.RouteList(nil, netlink.FAMILY_ALL) })
	type key struct {
		dst      netip.Prefix
		priority int
	}
	// Of equal routes the kernel uses the first, and replaces the first.
	seen := map[key]bool{}
	for _, route := range routes {
		k := key{kernel.Prefix(route.Dst), route.Priority}
		first := !seen[k]
		seen[k] = true
		if !first || route.LinkIndex != p.inner.Attrs().Index || route.Gw == nil || route.MTU == r.target.route || route.MTU != 0 && !slices.Contains(r.ours, route.MTU) {
			continue
		}
		route.MTU, route.Flags = r.target.route, route.Flags&unix.RTNH_F_ONLINK
		if route.Family == netlink.FAMILY_V6 {
			// Otherwise Linux raises the limit along with the link's, if they are equal.
			route.MTULock = route.MTU != 0
		}
		err = errors.Join(err, p.pod.RouteReplace(&route))
	}
	if err != nil {
		return fmt.Errorf("set the MTU of the routes behind %s: %w", p.port.Attrs().Name, err)
	}
	return nil
}

func podName(record cnistate.Attachment, port netlink.Link) string {
	if record.Pod.Name == "" {
		return "the pod behind " + port.Attrs().Name
	}
	return record.Pod.Namespace + "/" + record.Pod.Name
}
