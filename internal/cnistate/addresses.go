package cnistate

import (
	"cmp"
	"errors"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"

	"twill/internal/atomicfile"
	"twill/internal/smallfile"
)

// AddressDir holds, by default, a folder of address files for each network.
const AddressDir = "/var/lib/cni/networks"

// claimsFolder lies beside the networks' folders, whose names cannot start with a dot.
const claimsFolder = ".twill"

// ClaimDir is what twill keeps beside the reference plugin's files in AddressDir.
// Without it, either plugin can still free every address.
const ClaimDir = AddressDir + "/" + claimsFolder

// An AddressStore is one network's addresses on disk, as the reference plugin lays
// them out: a file named for each address, which holds its owner. Both plugins
// work under the same lock, so they can share a store.
type AddressStore struct{ Network, Dir, claims string }

// A Claim is twill's index from an attachment to its addresses, which spares ADD
// and DEL from reading every file. It is written before the address files and
// removed after them. They alone say who owns an address.
type Claim struct {
	Version int `json:"version"`
	ID
	Addresses []netip.Addr `json:"addresses"`
	Liveness
}

// Liveness is what ADD notes so that a later call can prove the pod gone.
type Liveness struct {
	Boot  string `json:"boot,omitempty"`
	Netns string `json:"netns,omitempty"`
	// NetnsInode is zero if Netns was not a namespace.
	NetnsInode uint64 `json:"netnsInode,omitempty"`
	HostLink   string `json:"hostLink,omitempty"`
}

// NewAddressStore returns a network's store. An empty dataDir means AddressDir.
func NewAddressStore(dataDir, network string) AddressStore {
	dataDir = cmp.Or(dataDir, AddressDir)
	return AddressStore{Network: network, Dir: filepath.Join(dataDir, network), claims: filepath.Join(dataDir, claimsFolder, network)}
}

// Lock waits for the store's lock, which every change needs.
func (s AddressStore) Lock() (unlock func(), err error) {
	return smallfile.Lock(filepath.Join(s.Dir, "lock"))
}

// Path names an address's file.
func (s AddressStore) Path(addr netip.Addr) string { return filepath.Join(s.Dir, addr.String()) }

func (s AddressStore) claimPath(id ID) string { return filepath.Join(s.claims, id.Digest()) }

func (s AddressStore) lastPath(set int) string {
	return filepath.Join(s.Dir, "last_reserved_ip."+strconv.Itoa(set))
}

// An Owner is the content of an address file.
type Owner string

func ownerOf(id ID) Owner { return Owner(id.Container + "\r\n" + id.IfName) }

// ID returns the attachment that an owner names. Early releases of the reference
// plugin wrote no interface.
func (o Owner) ID(network string) ID {
	container, ifName, _ := strings.Cut(string(o), "\n")
	return ID{Network: network, Container: strings.TrimSpace(container), IfName: ifName}
}

// MayBe reports whether the file names an attachment, or did before it was cut short.
func (o Owner) MayBe(id ID) bool { return strings.HasPrefix(string(ownerOf(id)), string(o)) }

// Garbled reports whether the content is anything but a container and an interface.
// It may also be an operator's note, or a file of an early reference plugin.
func (o Owner) Garbled() bool {
	container, ifName, _ := strings.Cut(string(o), "\r\n")
	unprintable := func(r rune) bool { return r <= ' ' || r > '~' }
	return container == "" || ifName == "" || strings.ContainsFunc(container+ifName, unprintable)
}

// owner reads an address file. A power loss may have cut it short, or left zeros.
func (s AddressStore) owner(addr netip.Addr) (o Owner, taken bool, err error) {
	text, err := smallfile.Read(s.Path(addr))
	return Owner(strings.Trim(string(text), " \t\r\n\x00")), err == nil, smallfile.IgnoreAbsent(err)
}

// addresses lists what is reserved, without opening a file.
func (s AddressStore) addresses() (addresses []netip.Addr, err error) {
	paths, err := smallfile.List(s.Dir)
	for _, path := range paths {
		if addr, err := netip.ParseAddr(filepath.Base(path)); err == nil {
			addresses = append(addresses, addr)
		}
	}
	return addresses, err
}

// Owners reads every address file. For one that is garbled, a claim may still know.
func (s AddressStore) Owners() (map[netip.Addr]Owner, error) {
	addresses, err := s.addresses()
	owners, garbled := map[netip.Addr]Owner{}, false
	for _, addr := range addresses {
		if o, taken, err := s.owner(addr); err != nil {
			return nil, err
		} else if taken {
			owners[addr], garbled = o, garbled || o.Garbled()
		}
	}
	if err != nil || !garbled {
		return owners, err
	}
	claims, err := smallfile.ReadAllJSON[Claim](s.claims)
	for _, c := range claims {
		for _, addr := range c.Addresses {
			if o, taken := owners[addr]; taken && o.Garbled() && s.HasClaim(c.ID) {
				owners[addr] = ownerOf(c.ID)
			}
		}
	}
	return owners, err
}

// HasClaim reports whether twill's plugin reserved addresses for an attachment.
func (s AddressStore) HasClaim(id ID) bool { return smallfile.Exists(s.claimPath(id)) }

// Claim returns an attachment's claim, with just the addresses that it still owns.
func (s AddressStore) Claim(id ID) (Claim, error) {
	c, _, err := smallfile.ReadJSON[Claim](s.claimPath(id))
	if err != nil {
		return Claim{}, err
	}
	var owned []netip.Addr
	for _, addr := range c.Addresses {
		o, taken, err := s.owner(addr)
		if err != nil {
			return Claim{}, err
		}
		if taken && (o.MayBe(id) || o.Garbled()) {
			owned = append(owned, addr)
		}
	}
	c.Addresses = owned
	return c, nil
}

// Reserve records a claim and its addresses, one from each range set. It undoes its work if it fails.
func (s AddressStore) Reserve(c Claim) error {
	c.Version = formatVersion
	err := atomicfile.WriteJSONUnsynced(s.claimPath(c.ID), c)
	for set, addr := range c.Addresses {
		if err == nil {
			err = atomicfile.WriteUnsynced(s.Path(addr), []byte(ownerOf(c.ID)))
		}
		if err == nil {
			err = smallfile.Overwrite(s.lastPath(set), []byte(addr.String()))
		}
	}
	if err != nil {
		return errors.Join(err, s.Release(c.ID, c.Addresses))
	}
	return nil
}

// Release frees an attachment's addresses, and removes its claim.
func (s AddressStore) Release(id ID, addresses []netip.Addr) error {
	if err := s.free(addresses); err != nil {
		return err
	}
	return atomicfile.Remove(s.claimPath(id))
}

func (s AddressStore) free(addresses []netip.Addr) error {
	for _, addr := range addresses {
		if err := atomicfile.Remove(s.Path(addr)); err != nil {
			return err
		}
	}
	return atomicfile.Sweep(s.Dir)
}

// Last returns the address that a range set gave last. It is only a hint, and is
// zero if it cannot be read.
func (s AddressStore) Last(set int) netip.Addr {
	text, _ := smallfile.Read(s.lastPath(set))
	addr, _ := netip.ParseAddr(strings.TrimSpace(string(text)))
	return addr
}

// Prune frees addresses of any owner. It then removes the claims that own
// nothing, such as those of pods that the reference plugin deleted.
func (s AddressStore) Prune(addresses []netip.Addr) error {
	paths, err := smallfile.List(s.claims)
	if err := errors.Join(err, s.free(addresses)); err != nil {
		return err
	}
	for _, path := range paths {
		c, found, err := smallfile.ReadJSON[Claim](path)
		if found {
			c, err = s.Claim(c.ID)
		}
		if err == nil && len(c.Addresses) == 0 {
			err = atomicfile.Remove(path)
		}
		if err != nil {
			return err
		}
	}
	return atomicfile.Sweep(s.claims)
}
