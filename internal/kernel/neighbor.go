package kernel

import (
	"net/netip"

	"github.com/vishvananda/netlink"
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

// permanent reports whether a neighbour that was found is a permanent one. Any
// other is given no link-layer address, so that it never equals a planned one.
func (n Neighbor) permanent() bool { return n.MAC != MAC{} || n.Remote.IsValid() }

// A foundNeighbor is a neighbour or FDB entry from netlink, whose link is not yet named.
type foundNeighbor struct {
	ip, remote     netip.Addr
	linkIndex      int
	mac            MAC
	fdb, permanent bool
}

func neighborFrom(found *netlink.Neigh) foundNeighbor {
	return foundNeighbor{
		ip: Addr(found.IP), remote: Addr(found.LLIPAddr), linkIndex: found.LinkIndex, mac: macOf(found.HardwareAddr),
		fdb: found.Family == unix.AF_BRIDGE, permanent: found.State&netlink.NUD_PERMANENT != 0,
	}
}

func (f foundNeighbor) neighbor(link string) Neighbor {
	if !f.permanent {
		return Neighbor{Link: link, IP: f.ip}
	}
	return Neighbor{Link: link, IP: f.ip, MAC: f.mac, Remote: f.remote}
}

// fdbEntry gives a learned entry no remote, so that it is left to the kernel.
func (f foundNeighbor) fdbEntry(link string) FDBEntry {
	if !f.permanent {
		return FDBEntry{Link: link, MAC: f.mac}
	}
	return FDBEntry{Link: link, MAC: f.mac, Remote: f.ip}
}

// readNeighbors reads the neighbours and FDB entries of twill's devices.
func (k *Kernel) readNeighbors(blame bool) error {
	neighbors, fdb := map[neighborKey]Neighbor{}, map[fdbKey]FDBEntry{}
	for _, device := range k.devices.want {
		link, exists := k.host.Interface(device.Name)
		if !exists {
			continue
		}
		for _, family := range [...]int{unix.AF_UNSPEC, unix.AF_BRIDGE} {
			list, err := k.netlink.NeighList(link.Index, family)
			if err != nil {
				return err
			}
			for i := range list {
				found := neighborFrom(&list[i])
				if e := found.fdbEntry(device.Name); found.fdb && k.fdb.matters(e) {
					fdb[e.key()] = e
				} else if n := found.neighbor(device.Name); !found.fdb && k.neighbors.matters(n) {
					neighbors[n.key()] = n
				}
			}
		}
	}
	k.neighbors.observe(neighbors, blame)
	k.fdb.observe(fdb, blame)
	return nil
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
		LinkIndex: index, Family: unix.AF_BRIDGE, State: netlink.NUD_PERMANENT, Flags: netlink.NTF_SELF,
		IP: e.Remote.AsSlice(), HardwareAddr: e.MAC[:],
	})
}

func (k *Kernel) putFDB(e FDBEntry) error { return k.changeFDB(e, k.netlink.NeighSet) }

func (k *Kernel) removeFDB(e FDBEntry) error { return ignoreGone(k.changeFDB(e, k.netlink.NeighDel)) }
