// Package rules keeps the plugin's nftables tables: host ports, ipMasq and
// macspoofchk.
//
// What each attachment needs is an Entry on disk, and the tables are a pure
// function of the entries. The plugin changes both under one lock; the agent
// takes the same lock to put the tables back after a firewall reload.
package rules

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"twill/internal/cnistate"
	"twill/internal/cnistate/statefile"
)

// Dir holds the entries. It is under /run because rules end with the boot.
const Dir = "/run/flannel/rules"

const lockPath = Dir + "/.lock"

// formatVersion rises only if a field changes its meaning.
const formatVersion = 1

// A Kind says who wrote an entry. An attachment has at most one of each.
type Kind string

// The kinds.
const (
	Bridge    Kind = "bridge"
	HostPorts Kind = "ports"
	// loopback is of no attachment. It guards a link that was allowed to carry
	// localhost's traffic to host ports, for as long as that link lasts.
	loopback Kind = "loopback"
)

// An Entry is what one attachment needs of the firewall.
type Entry struct {
	Version int  `json:"version"`
	Kind    Kind `json:"kind"`
	cnistate.ID
	// Added orders entries: the later one gets a host port that two ask for.
	Added int64 `json:"added"`
	// HostLink, if set, names a link on the node with which the entry ends.
	HostLink string `json:"hostLink,omitempty"`

	Ports []Port `json:"ports,omitempty"`

	// Masquerade holds the pod's addresses, if they are to be masqueraded toward
	// all but their own subnets, multicast and Exempt.
	Masquerade []netip.Prefix `json:"masquerade,omitempty"`
	Exempt     []netip.Prefix `json:"exempt,omitempty"`

	// OnlyMAC, if set, is the only source that frames from HostLink may have.
	OnlyMAC string `json:"onlyMAC,omitempty"`

	// Opened says that twill, and nobody before it, turned on HostLink's route_localnet.
	Opened bool `json:"opened,omitempty"`
}

// A Port leads from a port of the node to one of a pod, in one family.
type Port struct {
	// Protocol is an IP protocol number.
	Protocol uint8 `json:"protocol"`
	// Host has an unspecified address if any of the node's will do.
	Host netip.AddrPort `json:"host"`
	Pod  netip.AddrPort `json:"pod"`
	// Masqueraded holds the clients whose replies would not otherwise pass the node.
	Masqueraded []netip.Prefix `json:"masqueraded,omitempty"`
}

func (e Entry) empty() bool { return len(e.Ports)+len(e.Masquerade) == 0 && e.OnlyMAC == "" }

func path(id cnistate.ID, kind Kind) string {
	return filepath.Join(Dir, fmt.Sprintf("%s.%s.json", id.Digest(), kind))
}

func (e Entry) path() string { return path(e.ID, e.Kind) }

// Has reports whether an attachment has an entry of a kind.
func Has(id cnistate.ID, kind Kind) bool { return statefile.Exists(path(id, kind)) }

// List returns the entries, oldest first.
func List() ([]Entry, error) {
	entries, err := statefile.ReadAllJSON[Entry](Dir)
	slices.SortStableFunc(entries, func(a, b Entry) int { return cmp.Compare(a.Added, b.Added) })
	return entries, err
}
