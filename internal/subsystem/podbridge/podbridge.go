// Package podbridge keeps up the bridge that the plugin puts pods on.
package podbridge

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cnistate"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

const (
	bridgeRepair = "bridge"
	// connectedMetricIPv6 is what the kernel gives the route that comes with an address.
	connectedMetricIPv6 = 256
)

// podBridge repairs the plugin's bridge, but never makes it. It also moves it
// along when the node's subnet changes: the plugin would do so for the
// next pod, but until then the old subnet's route would hide its new owner.
type podBridge struct {
	subsystem.Base
	journal *journal.Journal
	mtu     mtuFollower
	// host is as it was when the bridge was last found or put right.
	host   *kernel.Host
	synced bool
	// gateways holds, by family, what the bridge with this index is known to
	// serve. A conflist may well ask for a bridge with no gateway.
	gateways [2]netip.Prefix
	index    int
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &podBridge{} }

func (*podBridge) Name() string { return "pod bridge" }

func (b *podBridge) Start(env subsystem.Env) (bool, error) {
	b.journal = env.Journal
	b.mtu.start(env)
	return true, nil
}

func (b *podBridge) Sync(pass *model.Pass) error {
	if pass.Unleased {
		b.host = nil // The subnet may be another node's by now, so its route is not worth repairing.
		return nil
	}
	return cmp.Or(b.syncBridge(pass), b.mtu.sync(pass))
}

func (b *podBridge) syncBridge(pass *model.Pass) error {
	if pass.Host == b.host && !pass.Replanned {
		return nil
	}
	if found, exists := pass.Host.Interface(kernel.PodBridge); exists {
		if err := cmp.Or(b.followSubnets(pass, found), b.repair(pass, found)); err != nil {
			b.host = nil
			return err
		}
	}
	b.host, b.synced = pass.Host, true
	return nil
}

// repair puts back a gateway that the bridge has served, and its route.
func (b *podBridge) repair(pass *model.Pass, found kernel.Interface) error {
	// The plugin may be half-way through making a bridge, but not one that was
	// there before the agent.
	inherited := !b.synced
	if found.Index != b.index {
		b.index, b.gateways = found.Index, [2]netip.Prefix{}
	}
	for _, family := range pass.Node.Families() {
		gateway := subnet.Gateway(pass.Node.Subnets[family])
		holds := slices.Contains(found.Addresses, gateway)
		routes := slices.ContainsFunc(pass.Host.Routes, func(r kernel.Route) bool { return r.Link == found.Name && r.Dst == gateway.Masked() })
		if holds && found.Up && routes || inherited && (holds || hasRoutedPods(gateway)) {
			b.gateways[family] = gateway
		}
		var fault string
		switch {
		case b.gateways[family] != gateway:
			continue
		case !found.Up:
			fault = "down"
		case !holds:
			fault = "without its gateway " + gateway.String()
		case !routes:
			fault = "without its route to " + gateway.Masked().String()
		default:
			continue
		}
		if !b.journal.MayRepair(bridgeRepair, found.Name) {
			return journal.ErrBackingOff
		}
		if err := restoreGateway(found.Link, gateway); err != nil {
			return fmt.Errorf("%s is %s, and cannot be repaired: %w", found.Name, fault, err)
		}
		b.journal.Repaired(bridgeRepair, found.Name, fault)
	}
	return nil
}

// hasRoutedPods reports whether the plugin's records show pods that use the
// bridge as this gateway. The address may have gone while no agent ran.
func hasRoutedPods(gateway netip.Prefix) bool {
	records, _ := cnistate.Attachments() // What cannot be read shows nothing.
	return slices.ContainsFunc(records, func(r cnistate.Attachment) bool {
		return r.Routed && r.Bridge == kernel.PodBridge &&
			slices.ContainsFunc(r.Addresses, func(p netip.Prefix) bool { return p.Masked() == gateway.Masked() })
	})
}

// restoreGateway brings a bridge up with a gateway, and the route that goes with it.
func restoreGateway(link netlink.Link, gateway netip.Prefix) error {
	node, err := kernel.Netlink()
	if err != nil {
		return err
	}
	defer node.Close()
	if err := cmp.Or(node.LinkSetUp(link), kernel.Readdress(node, link, nil, gateway)); err != nil {
		return err
	}
	route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: kernel.IPNet(gateway.Masked()), Protocol: unix.RTPROT_KERNEL}
	if route.Priority = connectedMetricIPv6; gateway.Addr().Is4() {
		route.Priority, route.Scope, route.Src = 0, netlink.SCOPE_LINK, gateway.Addr().AsSlice()
	}
	return node.RouteReplace(route)
}

// followSubnets gives the bridge the node's present subnets.
func (b *podBridge) followSubnets(pass *model.Pass, found kernel.Interface) error {
	var stale [2][]netip.Prefix
	for _, address := range found.Addresses {
		if !isPodGateway(pass, address) {
			continue // Not a pods' gateway, so not ours to change.
		}
		if family := subnet.FamilyOf(address.Addr()); pass.Node.Subnets[family].IsValid() && !pass.Node.Subnets[family].Overlaps(address) {
			stale[family] = append(stale[family], address)
		}
	}
	for family, old := range stale {
		if len(old) == 0 {
			continue
		}
		name := fmt.Sprintf("%s dev %s", old[0], found.Name)
		if !b.journal.MayRepair("address", name) {
			return journal.ErrBackingOff
		}
		if err := kernel.Readdress(new(netlink.Handle), found.Link, old, subnet.Gateway(pass.Node.Subnets[family])); err != nil {
			return err
		}
		b.journal.Repaired("address", name, "in a subnet that this node no longer has; restart the pods there")
	}
	return nil
}
