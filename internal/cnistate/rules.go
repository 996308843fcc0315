package cnistate

import (
	"cmp"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"twill/internal/atomicfile"
	"twill/internal/smallfile"
)

// RuleDir holds the entries. It is under /run because rules end with the boot.
const RuleDir = "/run/flannel/rules"

// RuleLock is held for any change to the entries, or to the tables made from them.
const RuleLock = RuleDir + "/.lock"

// A RuleKind says who wrote an entry. An attachment has at most one of each.
type RuleKind string

// The kinds.
const (
	BridgeRules   RuleKind = "bridge"
	HostPortRules RuleKind = "ports"
	// LoopbackRules is of no attachment. It guards a link that was allowed to carry
	// localhost's traffic to host ports, for as long as that link lasts.
	LoopbackRules RuleKind = "loopback"
)

// A RuleEntry is what one attachment needs of the firewall.
type RuleEntry struct {
	Version int      `json:"version"`
	Kind    RuleKind `json:"kind"`
	ID
	// Added orders entries: the later one gets a host port that two ask for.
	Added int64 `json:"added"`
	// HostLink, if set, names a link on the node with which the entry ends.
	HostLink string `json:"hostLink,omitempty"`

	Ports []HostPort `json:"ports,omitempty"`

	// Masquerade holds the pod's addresses, if they are to be masqueraded toward
	// all but their own subnets, multicast and Exempt.
	Masquerade []netip.Prefix `json:"masquerade,omitempty"`
	Exempt     []netip.Prefix `json:"exempt,omitempty"`

	// OnlyMAC, if set, is the only source that frames from HostLink may have.
	OnlyMAC string `json:"onlyMAC,omitempty"`

	// Opened says that twill, and nobody before it, turned on HostLink's route_localnet.
	Opened bool `json:"opened,omitempty"`
}

// A HostPort leads from a port of the node to one of a pod, in one family.
type HostPort struct {
	// Protocol is an IP protocol number.
	Protocol uint8 `json:"protocol"`
	// Host has an unspecified address if any of the node's will do.
	Host netip.AddrPort `json:"host"`
	Pod  netip.AddrPort `json:"pod"`
	// Masqueraded holds the clients whose replies would not otherwise pass the node.
	Masqueraded []netip.Prefix `json:"masqueraded,omitempty"`
}

// Empty reports whether the entry asks for no rule.
func (e RuleEntry) Empty() bool { return len(e.Ports)+len(e.Masquerade) == 0 && e.OnlyMAC == "" }

// RulePath names the file of an attachment's entry.
func RulePath(id ID, kind RuleKind) string {
	return filepath.Join(RuleDir, id.Digest()+"."+string(kind)+".json")
}

// HasRuleEntry reports whether an attachment has an entry of a kind.
func HasRuleEntry(id ID, kind RuleKind) bool { return smallfile.Exists(RulePath(id, kind)) }

// LoadRuleEntry reads an attachment's entry of a kind.
func LoadRuleEntry(id ID, kind RuleKind) (entry RuleEntry, found bool, err error) {
	return smallfile.ReadJSON[RuleEntry](RulePath(id, kind))
}

// Save writes the entry, as the newest.
func (e RuleEntry) Save() error {
	e.Version, e.Added = formatVersion, time.Now().UnixNano()
	return atomicfile.WriteJSONUnsynced(RulePath(e.ID, e.Kind), e)
}

// Remove deletes the entry's file.
func (e RuleEntry) Remove() error { return atomicfile.Remove(RulePath(e.ID, e.Kind)) }

// RuleEntries returns the entries, oldest first.
func RuleEntries() ([]RuleEntry, error) {
	entries, err := smallfile.ReadAllJSON[RuleEntry](RuleDir)
	slices.SortStableFunc(entries, func(a, b RuleEntry) int { return cmp.Compare(a.Added, b.Added) })
	return entries, err
}
