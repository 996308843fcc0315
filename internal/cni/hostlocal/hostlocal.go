// Package hostlocal is the host-local plugin: it hands out addresses from
// ranges, and records them in files on the node.
package hostlocal

import (
	"fmt"
	"net/netip"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"twill/internal/cni"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/smallfile"
)

// Plugin is the host-local plugin. A main plugin in the same process may fill
// in its fields, to help it tell live pods from those that are gone.
type Plugin struct {
	// HostLink names a link on the node that lasts as long as the attachment,
	// and that the caller has just made.
	HostLink string
	// Scan returns every address in use by pods that another plugin attached.
	// If it cannot be sure of having found them all, complete is false.
	Scan func() (inUse map[netip.Addr]bool, complete bool, err error)
}

// Add implements cni.Plugin.
func (p Plugin) Add(call *cni.Call) (*current.Result, error) {
	r, err := readRequest(call)
	if err != nil {
		return nil, err
	}
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: r.Routes}
	if result.DNS, err = readResolvConf(r.ResolvConf); err != nil {
		return nil, err
	}
	c := cnistate.Claim{ID: call.ID, Liveness: livenessOf(call.Netns, p.HostLink)}

	s := cnistate.NewAddressStore(r.DataDir, call.Network)
	unlock, err := s.Lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := p.releaseEarlier(s, call); err != nil {
		return nil, err
	}
	for i, set := range r.sets {
		addr, err := p.pick(s, call, r, i)
		if err != nil {
			return nil, err
		}
		c.Addresses = append(c.Addresses, addr)
		from := set[set.index(addr)]
		result.IPs = append(result.IPs, &current.IPConfig{
			Address: *kernel.IPNet(netip.PrefixFrom(addr, from.Subnet.Bits())),
			Gateway: from.Gateway.AsSlice(),
		})
	}
	return result, s.Reserve(c)
}

// releaseEarlier frees what an earlier attachment of the same name holds, if
// that one is gone.
func (p Plugin) releaseEarlier(s cnistate.AddressStore, call *cni.Call) error {
	earlier, err := s.Claim(call.ID)
	if err != nil || len(earlier.Addresses) == 0 {
		return err
	}
	// The caller could not have made its link if the earlier one were there.
	if remade := p.HostLink != "" && p.HostLink == earlier.HostLink; !remade && !gone(earlier.Liveness) {
		return fmt.Errorf("interface %s of container %s already has %s; DEL it first", call.IfName, call.Container, earlier.Addresses)
	}
	return s.Release(call.ID, earlier.Addresses)
}

// pick chooses the address from one range set, reclaiming if there is none free.
func (p Plugin) pick(s cnistate.AddressStore, call *cni.Call, r *request, set int) (netip.Addr, error) {
	candidates, wanted := r.sets[set].after(s.Last(set)), r.wanted[set]
	if wanted.IsValid() {
		candidates = slices.Values([]netip.Addr{wanted})
	}
	for _, reclaim := range []bool{false, true} {
		if reclaim {
			if err := p.reclaim(s, call, r.sets); err != nil {
				return netip.Addr{}, fmt.Errorf("reclaim the addresses of pods that are gone: %w", err)
			}
		}
		for addr := range candidates {
			if !smallfile.Exists(s.Path(addr)) {
				return addr, nil
			}
		}
	}
	if wanted.IsValid() {
		return netip.Addr{}, fmt.Errorf("the requested address %s is taken; %s names its owner", wanted, s.Path(wanted))
	}
	return netip.Addr{}, fmt.Errorf("no IP addresses available in range set %s: each belongs to a pod that may be alive (see %s); run fewer pods on the node, or give it a larger subnet", r.sets[set], s.Dir)
}

// withStore runs work under the lock of a call's cnistate.AddressStore, unless there is no store.
func withStore(call *cni.Call, work func(cnistate.AddressStore) error) error {
	s, err := storeOf(call)
	if err != nil || !smallfile.Exists(s.Dir) {
		return err
	}
	unlock, err := s.Lock()
	if err != nil {
		return err
	}
	defer unlock()
	return work(s)
}

// heldBy returns the addresses of a call's attachment, with those whose files are damaged.
func heldBy(s cnistate.AddressStore, call *cni.Call) ([]netip.Addr, error) {
	id := call.ID
	c, err := s.Claim(id)
	if err != nil || len(c.Addresses) > 0 {
		return c.Addresses, err
	}
	owners, err := s.Owners()
	var held []netip.Addr
	for addr, o := range owners {
		named := o.ID(s.Network)
		cutShort := o.MayBe(id) && (named.IfName == "" || !attached(s, named, call.Netns))
		if named == id || cutShort || o.Garbled() && inResult(call, addr) {
			held = append(held, addr)
		}
	}
	return held, err
}

func inResult(call *cni.Call, addr netip.Addr) bool {
	return call.Previous != nil && slices.ContainsFunc(call.Previous.IPs, func(ip *current.IPConfig) bool { return kernel.Addr(ip.Address.IP) == addr })
}

// attached tells a container's "eth1" from its "eth10" cut short.
func attached(s cnistate.AddressStore, id cnistate.ID, netns string) bool {
	found := s.HasClaim(id)
	err := sandbox.WithLinkIfPresent(netns, id.IfName, func(*sandbox.Sandbox, netlink.Link) error {
		found = true
		return nil
	})
	return found || err != nil
}

// Del implements cni.Plugin.
func (Plugin) Del(call *cni.Call) error {
	return withStore(call, func(s cnistate.AddressStore) error {
		held, err := heldBy(s, call)
		if err != nil {
			return err
		}
		return s.Release(call.ID, held)
	})
}

// Check implements cni.Plugin.
func (Plugin) Check(call *cni.Call) error {
	r, err := readRequest(call)
	if err != nil {
		return err
	}
	var held []netip.Addr
	err = withStore(call, func(s cnistate.AddressStore) (err error) {
		held, err = heldBy(s, call)
		return err
	})
	if err != nil {
		return err
	}
	if len(held) == 0 {
		return fmt.Errorf("no address is reserved for interface %s of container %s", call.IfName, call.Container)
	}
	_, reported := call.PodInterface(call.Previous)
	for _, prefix := range sandbox.Prefixes(reported) {
		if addr := prefix.Addr(); inAny(r.sets, addr) && !slices.Contains(held, addr) {
			return fmt.Errorf("%s is not reserved for interface %s of container %s", addr, call.IfName, call.Container)
		}
	}
	return nil
}

func inAny(sets []RangeSet, addr netip.Addr) bool {
	return slices.ContainsFunc(sets, func(set RangeSet) bool { return set.contains(addr) })
}

// GC implements cni.Plugin.
func (Plugin) GC(call *cni.Call) error {
	return withStore(call, func(s cnistate.AddressStore) error {
		owners, err := s.Owners()
		if err != nil {
			return err
		}
		return releaseWhere(s, call, owners, func(_ netip.Addr, o cnistate.Owner) (bool, error) { return call.Stale(o.ID(s.Network)), nil })
	})
}

// Status implements cni.Plugin. A full range does not count against it: the
// runtime would stop sending the ADD that reclaims addresses.
func (Plugin) Status(*cni.Call) error { return nil }
