package cnistate

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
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
	// Mark, if set, replaces the bit of the packet mark that asks for their clients to be masqueraded.
	Mark uint32 `json:"mark,omitempty"`

	// Masquerade holds the pod's addresses, if they are to be masqueraded toward
	// all but their own subnets, multicast and Exempt.
	Masquerade []netip.Prefix `json:"masquerade,omitempty"`
	Exempt     []netip.Prefix `json:"exempt,omitempty"`

	// OnlyMAC, if set, is the only source that frames from HostLink may have.
	OnlyMAC string `json:"onlyMAC,omitempty"`

	// Opened says that twill, and nobody before it, turned on HostLink's route_localnet.
	Opened bool `json:"opened,omitempty"`

	// damagedPath is the file of an entry that could not be read.
	damagedPath string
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

// Path names the entry's file.
func (e RuleEntry) Path() string {
	if e.Damaged() {
		return e.damagedPath
	}
	return RulePath(e.ID, e.Kind)
}

// Damaged reports whether the file could not be read. The entry then has its Kind,
// and its ID and HostLink if the attachment is on record.
func (e RuleEntry) Damaged() bool { return e.damagedPath != "" }

// IsOf reports whether the entry is an attachment's, even if it is damaged.
func (e RuleEntry) IsOf(id ID) bool {
	return e.ID == id || e.Damaged() && e.damagedPath == RulePath(id, e.Kind)
}

// HasRuleEntry reports whether an attachment has an entry of a kind.
func HasRuleEntry(id ID, kind RuleKind) bool { return smallfile.Exists(RulePath(id, kind)) }

// LoadRuleEntry reads an attachment's entry of a kind.
func LoadRuleEntry(id ID, kind RuleKind) (entry RuleEntry, found bool, err error) {
	entry, found, err = readRuleEntry(RulePath(id, kind))
	return entry, found && !entry.Damaged(), err
}

func readRuleEntry(path string) (e RuleEntry, exists bool, err error) {
	text, err := smallfile.Read(path)
	if err != nil {
		return e, false, smallfile.IgnoreAbsent(err)
	}
	if json.Unmarshal(text, &e) == nil && e.Path() == path && e.valid() {
		return e, true, nil
	}
	digest, kind, _ := strings.Cut(strings.TrimSuffix(filepath.Base(path), ".json"), ".")
	e = RuleEntry{Kind: RuleKind(kind), damagedPath: path}
	if record, _, _ := ReadAttachment(filepath.Join(AttachmentDir, digest+".json")); record.Digest() == digest {
		e.ID, e.HostLink = record.ID, record.HostVeth()
	}
	return e, true, nil
}

func (e RuleEntry) valid() bool {
	broken := func(p HostPort) bool { return !p.Host.IsValid() || !p.Pod.IsValid() || p.Protocol == 0 }
	return (e.Kind == LoopbackRules || !e.Empty()) && !slices.ContainsFunc(e.Ports, broken)
}

// Save writes the entry, as the newest.
func (e RuleEntry) Save() error {
	e.Version, e.Added = formatVersion, time.Now().UnixNano()
	return atomicfile.WriteJSONUnsynced(RulePath(e.ID, e.Kind), e)
}

// Remove deletes the entry's file.
func (e RuleEntry) Remove() error { return atomicfile.Remove(e.Path()) }

// RuleEntries returns the entries, oldest first, with those that are damaged.
func RuleEntries() (entries []RuleEntry, err error) {
	paths, err := smallfile.List(RuleDir)
	for _, path := range paths {
		if !strings.HasSuffix(path, ".json") {
			continue
		}
		if entry, exists, err := readRuleEntry(path); err != nil {
			return nil, err
		} else if exists {
			entries = append(entries, entry)
		}
	}
	slices.SortStableFunc(entries, func(a, b RuleEntry) int { return cmp.Compare(a.Added, b.Added) })
	return entries, err
}
