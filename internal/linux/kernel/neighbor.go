package kernel

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/subnet"
)

type neighborKey struct {
	link string
	ip   netip.Addr
}

type fdbKey struct {
	link string
	mac  MAC
}

func (n Neighbor) key() neighborKey { return neighborKey{n.Link, n.IP} }
func (e FDBEntry) key() fdbKey      { return fdbKey{e.Link, e.MAC} }

// ownFDBState marks twill's FDB entries, which have no protocol number. To the
// kernel and to `bridge fdb` it is the same as plain NUD_PERMANENT.
const ownFDBState = netlink.NUD_PERMANENT | netlink.NUD_REACHABLE

// leftovers holds the gateways of twill's routes, and the MACs of its FDB entries,
// that are not in the plan.
type leftovers struct {
	gateways map[neighborKey]bool
	macs     map[fdbKey]bool
}

// ownsNeighbor reports whether a neighbour is twill's. It has no mark of its own,
// but lies between a route and an FDB entry, which have. One that is not permanent
// was given no link-layer address, so that it never equals a planned one.
func (k *Kernel) ownsNeighbor(n Neighbor) bool {
	permanent := n.MAC != MAC{} || n.Remote.IsValid()
	return permanent && (k.leftovers.gateways[n.key()] || k.leftovers.macs[fdbKey{n.Link, n.MAC}])
}

// A foundNeighbor is a neighbour or FDB entry from netlink, whose link is not yet named.
type foundNeighbor struct {
	ip, remote             netip.Addr
	linkIndex              int
	mac                    MAC
	fdb, permanent, marked bool
}

func neighborFrom(found *netlink.Neigh) foundNeighbor {
	return foundNeighbor{
		ip: Addr(found.IP), remote: Addr(found.LLIPAddr), linkIndex: found.LinkIndex, mac: macOf(found.HardwareAddr),
		fdb: found.Family == unix.AF_BRIDGE, permanent: found.State&netlink.NUD_PERMANENT != 0, marked: found.State == ownFDBState,
	}
}

func (f foundNeighbor) neighbor(link string) Neighbor {
	if !f.permanent {
		return Neighbor{Link: link, IP: f.ip}
	}
	return Neighbor{Link: link, IP: f.ip, MAC: f.mac, Remote: f.remote}
}

func (f foundNeighbor) fdbEntry(link string) FDBEntry {
	return FDBEntry{Link: link, MAC: f.mac, Remote: f.ip, foreign: !f.marked}
}

func (k *Kernel) readNeighbors(countAsRepair bool) error {
	k.leftovers = leftovers{map[neighborKey]bool{}, map[fdbKey]bool{}}
	defer func() { k.leftovers = leftovers{} }()
	for route := range k.routes.surplus() {
		k.leftovers.gateways[neighborKey{route.Link, route.Via}] = true
	}
	for entry := range k.fdb.surplus() {
		k.leftovers.macs[entry.key()] = true
	}
	return k.neighbors.observe(countAsRepair, func(visit func(Neighbor)) error {
		return k.dumpNeighbors(unix.AF_UNSPEC, func(found foundNeighbor, link string) { visit(found.neighbor(link)) })
	})
}

func (k *Kernel) readFDB(countAsRepair bool) error {
	return k.fdb.observe(countAsRepair, func(visit func(FDBEntry)) error {
		return k.dumpNeighbors(unix.AF_BRIDGE, func(found foundNeighbor, link string) { visit(found.fdbEntry(link)) })
	})
}

// dumpNeighbors visits the entries of twill's devices. Unlike the library's
// NeighList, it never holds the whole table.
func (k *Kernel) dumpNeighbors(family uint8, visit func(found foundNeighbor, link string)) error {
	if len(k.devices.want) == 0 {
		return nil
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETNEIGH, unix.NLM_F_DUMP)
	request.AddData(&netlink.Ndmsg{Family: family})
	return request.ExecuteIter(unix.NETLINK_ROUTE, unix.RTM_NEWNEIGH, func(message []byte) bool {
		if found, err := netlink.NeighDeserialize(message); err == nil && k.devices.plans(k.names[found.LinkIndex]) {
			visit(neighborFrom(found), k.names[found.LinkIndex])
		}
		return true
	})
}

func (k *Kernel) changeNeighbor(n Neighbor, change func(*netlink.Neigh) error) error {
	index, err := k.linkIndex(n.Link)
	if err != nil {
		return err
	}
	request := &netlink.Neigh{
		LinkIndex: index, Family: addressFamilies[subnet.FamilyOf(n.IP)], State: netlink.NUD_PERMANENT, Type: unix.RTN_UNICAST,
		IP: n.IP.AsSlice(), HardwareAddr: n.MAC[:], LLIPAddr: n.Remote.AsSlice(),
	}
	return change(request)
}

func (k *Kernel) putNeighbor(n Neighbor) error { return k.changeNeighbor(n, k.netlink.NeighSet) }

func (k *Kernel) removeNeighbor(n Neighbor) error {
	return ignoreGone(k.changeNeighbor(n, k.netlink.NeighDel))
}

func (k *Kernel) changeFDB(e FDBEntry, change func(*netlink.Neigh) error) error {
	index, err := k.linkIndex(e.Link)
	if err != nil {
		return err
	}
	return change(&netlink.Neigh{
		LinkIndex: index, Family: unix.AF_BRIDGE, State: ownFDBState, Flags: netlink.NTF_SELF,
		IP: e.Remote.AsSlice(), HardwareAddr: e.MAC[:],
	})
}

func (k *Kernel) putFDB(e FDBEntry) error { return k.changeFDB(e, k.netlink.NeighSet) }

func (k *Kernel) removeFDB(e FDBEntry) error { return ignoreGone(k.changeFDB(e, k.netlink.NeighDel)) }
