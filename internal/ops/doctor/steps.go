package doctor

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/linux/sysctl"
	"twill/internal/probe"
	"twill/internal/status"
	"twill/subnet"
)

// agentRepairs is the remedy for an entry that the agent is responsible for.
const agentRepairs = "a running agent puts it back at once, so see `twill status`"

// A tracer follows one packet out of this node, or to its end here. Each step
// starts from what the last one found.
type tracer struct {
	*nodeState
	source, dest netip.Addr

	veth, bridge, out netlink.Link
	nextHop           netip.Addr
	nextMAC           net.HardwareAddr
	// remote is the node that the packet is sent to, if it goes to one.
	remote netip.Addr
}

func isUp(link netlink.Link) bool { return link.Attrs().RawFlags&unix.IFF_LOWER_UP != 0 }

// neighbor finds an entry on a link, or on any link if the index is 0.
func neighbor(linkIndex, family int, matches func(netlink.Neigh) bool) (netlink.Neigh, bool) {
	entries, _ := netlink.NeighList(linkIndex, family) // What cannot be listed is not found.
	if i := slices.IndexFunc(entries, matches); i >= 0 {
		return entries[i], true
	}
	return netlink.Neigh{}, false
}

func neighborOf(linkIndex int, addr netip.Addr) (netlink.Neigh, bool) {
	return neighbor(linkIndex, netlink.FAMILY_ALL, func(n netlink.Neigh) bool {
		return kernel.Addr(n.IP) == addr && n.State&(netlink.NUD_FAILED|netlink.NUD_INCOMPLETE) == 0
	})
}

func fdbOf(linkIndex int, mac net.HardwareAddr) (netlink.Neigh, bool) {
	return neighbor(linkIndex, unix.AF_BRIDGE, func(n netlink.Neigh) bool { return slices.Equal(n.HardwareAddr, mac) })
}

// vethOf finds the node's end of a local pod's link: in the plugin's records
// or, for a pod that Flannel attached, by asking the bridge.
func vethOf(ctx context.Context, check string, pod netip.Addr) (netlink.Link, status.Check) {
	index, name := 0, pod.String()
	records, _ := cnistate.Attachments() // Without them, the bridge still knows.
	for _, record := range records {
		if slices.ContainsFunc(record.Addresses, func(p netip.Prefix) bool { return p.Addr() == pod }) {
			if index = record.HostIndex; record.Pod.Name != "" {
				name = record.Pod.Namespace + "/" + record.Pod.Name
			}
		}
	}
	if index == 0 {
		probe.Touch(ctx, pod)
		if entry, found := neighborOf(0, pod); found {
			port, _ := fdbOf(0, entry.HardwareAddr)
			index = port.LinkIndex
		}
	}
	veth, err := netlink.LinkByIndex(index)
	switch {
	case err != nil:
		return nil, status.Failed(check, "no pod on this node has a link with the address %s; check the address, or restart the pod", pod)
	case !isUp(veth):
		return nil, status.Failed(check, "%s, the link of %s, is down at one end; run `ip link set %[1]s up`, or restart the pod", veth.Attrs().Name, name)
	}
	return veth, status.Checked(check, fmt.Sprintf("%s is on %s", name, veth.Attrs().Name))
}

func (t *tracer) leavePod(ctx context.Context) (found status.Check) {
	t.veth, found = vethOf(ctx, "veth", t.source)
	return found
}

func (t *tracer) crossBridge(context.Context) status.Check {
	const check = "bridge"
	var err error
	if t.bridge, err = netlink.LinkByIndex(t.veth.Attrs().MasterIndex); err != nil {
		return status.Failed(check, "%s is on no bridge; run `ip link set %[1]s master %s`, or restart the pod", t.veth.Attrs().Name, kernel.PodBridge)
	}
	bridge, _ := t.Host.Interface(t.bridge.Attrs().Name)
	i := slices.IndexFunc(bridge.Addresses, func(gateway netip.Prefix) bool { return gateway.Contains(t.source) })
	switch {
	case !bridge.Up:
		return status.Failed(check, "%s is down; run `ip link set %[1]s up`", bridge.Name)
	case i < 0:
		return status.Failed(check, "%s does not hold the pod's gateway; starting any pod puts it back", bridge.Name)
	case !kernel.RoutesTo(t.source, bridge.Index):
		return status.Failed(check, "replies to %s are not routed to %s; %s", t.source, bridge.Name, agentRepairs)
	}
	return status.Checked(check, fmt.Sprintf("%s holds the gateway %s", bridge.Name, bridge.Addresses[i]))
}

func (t *tracer) route(context.Context) status.Check {
	const check = "route"
	forwarding := sysctl.Forwarding[subnet.FamilyOf(t.source)]
	if on, err := sysctl.Proc.IsOn(forwarding); err == nil && !on {
		return status.Failed(check, "%v", sysctl.SwitchedOff(forwarding))
	}
	from := &netlink.RouteGetOptions{}
	if t.isHere(t.source) {
		from.SrcAddr = t.source.AsSlice()
	}
	if t.bridge != nil {
		from.IifIndex = t.bridge.Attrs().Index
	}
	routes, err := netlink.RouteGetWithOptions(t.dest.AsSlice(), from)
	if err == nil {
		t.out, err = netlink.LinkByIndex(routes[0].LinkIndex)
	}
	switch {
	case err != nil && t.Networks.Contains(t.dest):
		return status.Failed(check, "no route leads to %s: either no node holds its subnet, or the route is missing; %s", t.dest, agentRepairs)
	case err != nil:
		return status.Failed(check, "no route leads to %s (%v); give the node a default route", t.dest, err)
	case routes[0].Type == unix.RTN_LOCAL:
		return status.Checked(check, fmt.Sprintf("%s is the node's own", t.dest))
	}
	found := fmt.Sprintf("%s dev %s", t.dest, t.out.Attrs().Name)
	if t.nextHop = t.dest; routes[0].Gw != nil {
		t.nextHop = kernel.Addr(routes[0].Gw)
		found = fmt.Sprintf("%s via %s dev %s", t.dest, t.nextHop, t.out.Attrs().Name)
	}
	return status.Checked(check, found)
}

func (t *tracer) resolve(ctx context.Context) status.Check {
	const check = "neighbour"
	if !t.nextHop.IsValid() || t.IsLocal(t.dest) || t.out.Attrs().EncapType != "ether" {
		return status.Check{}
	}
	link, remedy := t.out.Attrs().Name, agentRepairs
	if !kernel.IsOverlay(link) {
		remedy = "check that it is up, and on this link"
		probe.Touch(ctx, t.nextHop)
	}
	entry, found := neighborOf(t.out.Attrs().Index, t.nextHop)
	if !found {
		return status.Failed(check, "%s has no MAC address on %s; %s", t.nextHop, link, remedy)
	}
	t.nextMAC = entry.HardwareAddr
	return status.Checked(check, fmt.Sprintf("%s is at %s", t.nextHop, t.nextMAC))
}

func (t *tracer) encapsulate(context.Context) status.Check {
	const check = "FDB"
	vxlan, ok := t.out.(*netlink.Vxlan)
	if !ok {
		return status.Check{}
	}
	entry, found := fdbOf(vxlan.Index, t.nextMAC)
	if !found {
		return status.Failed(check, "%s does not know where %s lives; %s", vxlan.Name, t.nextMAC, agentRepairs)
	}
	t.remote = kernel.Addr(entry.IP)
	return status.Checked(check, fmt.Sprintf("%s lives at %s, UDP port %d, VNI %d", t.nextMAC, t.remote, vxlan.Port, vxlan.VxlanId))
}

func (t *tracer) arrive(ctx context.Context) status.Check {
	const check = "peer"
	if t.IsLocal(t.dest) && t.nextHop.IsValid() {
		_, found := vethOf(ctx, "destination", t.dest)
		return found
	}
	i := slices.IndexFunc(t.Peers, func(peer status.Peer) bool { return peer.State != status.Skipped && peer.Subnet.Contains(t.dest) })
	if i < 0 && !t.remote.IsValid() {
		return status.Check{}
	}
	peer := status.Peer{Name: "the peer", Family: subnet.FamilyOf(t.dest), Subnet: subnet.Host(t.nextHop), Address: t.remote}
	if i >= 0 {
		peer = t.Peers[i]
	}
	if peer.Windows {
		return status.Undecided(check, "%s runs Windows, which answers no ping", peer.Name)
	}
	return t.testPeers(ctx, check, fmt.Sprintf("%s at %s answers", peer.Name, peer.Address), peer)
}
