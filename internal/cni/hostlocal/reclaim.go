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
	"twill/internal/cni/rules"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/cnistate/statefile"
	"twill/internal/smallfile"
)

// evidence is what ADD notes so that a later call can prove the pod gone.
// Whatever cannot be proved counts as alive.
type evidence struct {
	Boot  string `json:"boot,omitempty"`
	Netns string `json:"netns,omitempty"`
	// NetnsInode is zero if Netns was not a namespace.
	NetnsInode uint64 `json:"netnsInode,omitempty"`
	HostLink   string `json:"hostLink,omitempty"`
}

var bootID = sync.OnceValue(func() string {
	text, _ := smallfile.Read("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(text))
})

func gatherEvidence(netns, hostLink string) evidence {
	inode, _ := namespaceInode(netns) // Callers that want only an address name no real namespace.
	return evidence{Boot: bootID(), Netns: netns, NetnsInode: inode, HostLink: hostLink}
}

// namespaceInode identifies the namespace at path. It is zero if there is none.
func namespaceInode(path string) (uint64, error) {
	var fsInfo unix.Statfs_t
	if err := unix.Statfs(path, &fsInfo); err != nil || fsInfo.Type != unix.NSFS_MAGIC {
		return 0, statefile.IgnoreAbsent(err)
	}
	var info unix.Stat_t
	err := unix.Stat(path, &info)
	return info.Ino, statefile.IgnoreAbsent(err)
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

func (e evidence) gone() bool {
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
	node, err := sandbox.Node()
	if err != nil {
		return false
	}
	defer node.Close()
	link, err := sandbox.FindLink(node, name)
	return link == nil && err == nil
}

// reclaim frees the addresses whose pods are provably gone.
func (p Plugin) reclaim(s store, call *cni.Call, sets []RangeSet) error {
	owners, err := s.owners()
	if err != nil {
		return err
	}
	absent, err := p.absentFromCensus(owners)
	if err != nil {
		return err
	}
	return s.releaseWhere(call, owners, func(addr netip.Addr, o owner) (bool, error) {
		if o == "" {
			// Both plugins write under the lock, so its writer died.
			return true, nil
		}
		id := o.id(s.network)
		c, err := s.claimed(id)
		if err != nil {
			return false, err
		}
		if slices.Contains(c.Addresses, addr) {
			return c.gone(), nil
		}
		// A file that names no interface may be an operator's reservation. And the
		// census passes over twill's own pods, of which this may be one without its claim.
		return absent[o] && id.IfName != "" && inAny(sets, addr) && linkGone(id.HostVeth()), nil
	})
}

// absentFromCensus returns the owners of whose addresses none is in use, if that can be known.
func (p Plugin) absentFromCensus(owners map[netip.Addr]owner) (map[owner]bool, error) {
	if p.Census == nil {
		return nil, nil
	}
	inUse, complete, err := p.Census()
	if !complete {
		return nil, err
	}
	absent := map[owner]bool{}
	for _, o := range owners {
		absent[o] = true
	}
	for addr := range inUse {
		delete(absent, owners[addr])
	}
	return absent, err
}

// releaseWhere frees each address that is doomed. It first removes what else
// their owners left, so that no host port leads to the next pod at an address.
func (s store) releaseWhere(call *cni.Call, owners map[netip.Addr]owner, doomed func(netip.Addr, owner) (bool, error)) error {
	var addresses []netip.Addr
	var ids []cnistate.ID
	for addr, o := range owners {
		if ok, err := doomed(addr, o); err != nil {
			return err
		} else if !ok {
			continue
		}
		addresses = append(addresses, addr)
		// The caller's own name on an old file must not cost it the state that it is building.
		if id := o.id(s.network); id.Container != "" && id != call.ID && !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	if err := forget(call, ids); err != nil {
		return err
	}
	for _, addr := range addresses {
		if err := statefile.Remove(s.addressPath(addr)); err != nil {
			return err
		}
	}
	return s.pruneClaims()
}

func forget(call *cni.Call, ids []cnistate.ID) error {
	if len(ids) == 0 {
		return nil
	}
	errs := []error{rules.RemoveWhere(func(e rules.Entry) bool { return slices.Contains(ids, e.ID) }), reference.RemoveRules(ids...)}
	for _, id := range ids {
		errs = append(errs, cnistate.RemoveAttachment(id))
	}
	if call.OnReclaim != nil {
		errs = append(errs, call.OnReclaim(ids))
	}
	return errors.Join(errs...)
}
