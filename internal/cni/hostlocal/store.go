package hostlocal

import (
	"cmp"
	"errors"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/cnistate/statefile"
	"twill/internal/smallfile"
)

// DefaultDataDir holds a folder of address files for each network.
const DefaultDataDir = "/var/lib/cni/networks"

// claimsFolder lies beside the networks' folders, whose names cannot start with a dot.
const claimsFolder = ".twill"

const claimVersion = 1

// A store is one network's addresses on disk, as the reference plugin lays them
// out: a file named for each address, which holds its owner. Both plugins work
// under the same lock, so they can share a store.
type store struct{ network, dir, claims string }

// A claim is twill's index from an attachment to its addresses, which spares
// ADD and DEL from reading every file, and the evidence for telling later
// whether the pod is gone. It is written before the address files and removed
// after them. They alone say who owns an address.
type claim struct {
	Version int `json:"version"`
	cnistate.ID
	Addresses []netip.Addr `json:"addresses"`
	evidence
}

func newStore(dataDir, network string) store {
	dataDir = cmp.Or(dataDir, DefaultDataDir)
	return store{network: network, dir: filepath.Join(dataDir, network), claims: filepath.Join(dataDir, claimsFolder, network)}
}

func (s store) lock() (func(), error) { return statefile.Lock(filepath.Join(s.dir, "lock")) }

func (s store) addressPath(addr netip.Addr) string { return filepath.Join(s.dir, addr.String()) }

func (s store) claimPath(id cnistate.ID) string { return filepath.Join(s.claims, id.Digest()) }

func (s store) lastPath(set int) string {
	return filepath.Join(s.dir, "last_reserved_ip."+strconv.Itoa(set))
}

// An owner is the content of an address file.
type owner string

func ownerOf(id cnistate.ID) owner { return owner(id.Container + "\r\n" + id.IfName) }

// id returns the attachment that an owner names. Early releases of the
// reference plugin wrote no interface.
func (o owner) id(network string) cnistate.ID {
	container, ifName, _ := strings.Cut(string(o), "\n")
	return cnistate.ID{Network: network, Container: strings.TrimSpace(container), IfName: ifName}
}

// owner reads an address file. A power loss may have cut it short, or left zeros.
func (s store) owner(addr netip.Addr) (o owner, taken bool, err error) {
	text, err := smallfile.Read(s.addressPath(addr))
	return owner(strings.Trim(string(text), " \t\r\n\x00")), err == nil, statefile.IgnoreAbsent(err)
}

// owners reads every address file.
func (s store) owners() (map[netip.Addr]owner, error) {
	paths, err := statefile.List(s.dir)
	if err != nil {
		return nil, err
	}
	owners := map[netip.Addr]owner{}
	for _, path := range paths {
		addr, err := netip.ParseAddr(filepath.Base(path))
		if err != nil {
			continue
		}
		if o, taken, err := s.owner(addr); err != nil {
			return nil, err
		} else if taken {
			owners[addr] = o
		}
	}
	return owners, nil
}

// claimed returns an attachment's claim, with just the addresses that it still owns.
func (s store) claimed(id cnistate.ID) (claim, error) {
	c, _, err := statefile.ReadJSON[claim](s.claimPath(id))
	if err != nil {
		return claim{}, err
	}
	var owned []netip.Addr
	for _, addr := range c.Addresses {
		o, taken, err := s.owner(addr)
		if err != nil {
			return claim{}, err
		}
		if taken && strings.HasPrefix(string(ownerOf(id)), string(o)) {
			owned = append(owned, addr)
		}
	}
	c.Addresses = owned
	return c, nil
}

// held returns an attachment's addresses, with those whose files were cut short.
// Netns is its pod's namespace, if that is known.
func (s store) held(id cnistate.ID, netns string) ([]netip.Addr, error) {
	c, err := s.claimed(id)
	if err != nil || len(c.Addresses) > 0 {
		return c.Addresses, err
	}
	owners, err := s.owners()
	var held []netip.Addr
	for addr, o := range owners {
		if !strings.HasPrefix(string(ownerOf(id)), string(o)) {
			continue
		}
		if named := o.id(s.network); named == id || named.IfName == "" || !s.exists(named, netns) {
			held = append(held, addr)
		}
	}
	return held, err
}

// exists tells a container's "eth1" from its "eth10" cut short.
func (s store) exists(id cnistate.ID, netns string) bool {
	found := statefile.Exists(s.claimPath(id))
	err := sandbox.WithLinkIfPresent(netns, id.IfName, func(*sandbox.Sandbox, netlink.Link) error {
		found = true
		return nil
	})
	return found || err != nil
}

// reserve records a claim and its addresses. It undoes its work if it fails.
func (s store) reserve(c claim) error {
	c.Version = claimVersion
	err := statefile.WriteJSON(s.claimPath(c.ID), c)
	for set, addr := range c.Addresses {
		if err == nil {
			err = statefile.Write(s.addressPath(addr), []byte(ownerOf(c.ID)))
		}
		if err == nil {
			err = smallfile.Overwrite(s.lastPath(set), []byte(addr.String()))
		}
	}
	if err != nil {
		return errors.Join(err, s.release(c.ID, c.Addresses))
	}
	return nil
}

func (s store) release(id cnistate.ID, addresses []netip.Addr) error {
	for _, addr := range addresses {
		if err := statefile.Remove(s.addressPath(addr)); err != nil {
			return err
		}
	}
	return errors.Join(statefile.Sweep(s.dir), statefile.Remove(s.claimPath(id)))
}

// last returns the address that a range set gave last. It is only a hint, and
// is zero if it cannot be read.
func (s store) last(set int) netip.Addr {
	text, _ := smallfile.Read(s.lastPath(set))
	addr, _ := netip.ParseAddr(strings.TrimSpace(string(text)))
	return addr
}

// pruneClaims removes the claims that own nothing, such as those of pods that
// the reference plugin deleted.
func (s store) pruneClaims() error {
	paths, err := statefile.List(s.claims)
	if err != nil {
		return err
	}
	for _, path := range paths {
		c, found, err := statefile.ReadJSON[claim](path)
		if found {
			c, err = s.claimed(c.ID)
		}
		if err == nil && len(c.Addresses) == 0 {
			err = statefile.Remove(path)
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(statefile.Sweep(s.dir), statefile.Sweep(s.claims))
}
