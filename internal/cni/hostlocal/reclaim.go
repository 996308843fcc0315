package hostlocal

import (
	"errors"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"twill/internal/cni"
	"twill/internal/cni/reference"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/podrules"
	"twill/internal/smallfile"
)

var bootID = sync.OnceValue(func() string {
	text, _ := smallfile.Read("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(text))
})

func livenessOf(netns, hostLink string) cnistate.Liveness {
	inode, _ := namespaceInode(netns) // Callers that want only an address name no real namespace.
	return cnistate.Liveness{Boot: bootID(), Netns: netns, NetnsInode: inode, HostLink: hostLink}
}

// namespaceInode identifies the namespace at path. It is zero if there is none.
func namespaceInode(path string) (uint64, error) {
	var fsInfo unix.Statfs_t
	if err := unix.Statfs(path, &fsInfo); err != nil || fsInfo.Type != unix.NSFS_MAGIC {
		return 0, smallfile.IgnoreAbsent(err)
	}
	var info unix.Stat_t
	err := unix.Stat(path, &info)
	return info.Ino, smallfile.IgnoreAbsent(err)
}

// namespacesInUse holds the network namespace of every process.
var namespacesInUse = sync.OnceValue(func() map[uint64]bool {
	paths, _ := filepath.Glob("/proc/[0-9]*/ns/net") // Only a bad pattern fails.
	inUse := map[uint64]bool{}
	for _, path := range paths {
		inode, _ := namespaceInode(path)
		inUse[inode] = true
	}
	return inUse
})

// gone reports whether a pod is provably gone. Whatever cannot be proved counts as alive.
func gone(e cnistate.Liveness) bool {
	if e.NetnsInode == 0 {
		// The address may be for something that outlives even a reboot.
		return false
	}
	if e.Boot != "" && bootID() != "" && e.Boot != bootID() {
		return true
	}
	if inode, err := namespaceInode(e.Netns); err != nil || inode == e.NetnsInode {
		return false
	}
	// A namespace outlives its path while anything else holds it.
	if e.HostLink == "" {
		return !namespacesInUse()[e.NetnsInode]
	}
	return linkGone(e.HostLink)
}

func linkGone(name string) bool {
	node, err := kernel.Netlink()
	if err != nil {
		return false
	}
	defer node.Close()
	link, err := kernel.FindLink(node, name)
	return link == nil && err == nil
}

// reclaim frees the addresses whose pods are provably gone.
func (p Plugin) reclaim(s cnistate.AddressStore, call *cni.Call, sets []RangeSet) error {
	owners, err := s.Owners()
	if err != nil {
		return err
	}
	absent, err := p.absentFromScan(owners)
	if err != nil {
		return err
	}
	return releaseWhere(s, call, owners, func(addr netip.Addr, o cnistate.Owner) (bool, error) {
		if o == "" {
			// Both plugins write under the lock, so its writer died.
			return true, nil
		}
		id := o.ID(s.Network)
		c, err := s.Claim(id)
		if err != nil {
			return false, err
		}
		if slices.Contains(c.Addresses, addr) {
			return gone(c.Liveness), nil
		}
		// A file that names no interface may be an operator's reservation. And the
		// scan passes over twill's own pods, of which this may be one without its claim.
		return absent[o] && id.IfName != "" && inAny(sets, addr) && linkGone(id.HostVeth()), nil
	})
}

// absentFromScan returns the owners of whose addresses none is in use, if that can be known.
func (p Plugin) absentFromScan(owners map[netip.Addr]cnistate.Owner) (map[cnistate.Owner]bool, error) {
	if p.Scan == nil {
		return nil, nil
	}
	inUse, complete, err := p.Scan()
	if !complete {
		return nil, err
	}
	absent := map[cnistate.Owner]bool{}
	for _, o := range owners {
		absent[o] = true
	}
	for addr := range inUse {
		delete(absent, owners[addr])
	}
	return absent, err
}

// releaseWhere frees each address that stale selects. It first removes what else
// their owners left, so that no host port leads to the next pod at an address.
func releaseWhere(s cnistate.AddressStore, call *cni.Call, owners map[netip.Addr]cnistate.Owner, stale func(netip.Addr, cnistate.Owner) (bool, error)) error {
	var addresses []netip.Addr
	var ids []cnistate.ID
	for addr, o := range owners {
		if ok, err := stale(addr, o); err != nil {
			return err
		} else if !ok {
			continue
		}
		addresses = append(addresses, addr)
		// The caller's own name on an old file must not cost it the state that it is building.
		if id := o.ID(s.Network); id.Container != "" && id != call.ID && !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	if err := removeLeftovers(call, ids); err != nil {
		return err
	}
	return s.Prune(addresses)
}

func removeLeftovers(call *cni.Call, ids []cnistate.ID) error {
	if len(ids) == 0 {
		return nil
	}
	errs := []error{podrules.RemoveWhere(func(e cnistate.RuleEntry) bool { return slices.ContainsFunc(ids, e.IsOf) }), reference.RemoveRules(ids...)}
	for _, id := range ids {
		errs = append(errs, cnistate.RemoveAttachment(id))
	}
	if call.OnReclaim != nil {
		errs = append(errs, call.OnReclaim(ids))
	}
	return errors.Join(errs...)
}
