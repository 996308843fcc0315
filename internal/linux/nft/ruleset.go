// Package nft keeps nftables tables as they are described.
//
// A description is made of plain values that print as the ruleset reads. A
// Table takes descriptions, whole or piece by piece, and commits what differs
// in one transaction. It also puts itself right when another program changes it.
package nft

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"twill/subnet"
)

// A Family is the kind of packets that a table sees.
type Family uint8

// The families. Tables are described in Inet or Bridge; the other two name
// those of other programs.
const (
	Inet   Family = unix.NFPROTO_INET
	Bridge Family = unix.NFPROTO_BRIDGE
	IP     Family = unix.NFPROTO_IPV4
	IP6    Family = unix.NFPROTO_IPV6
)

// FamilyOf returns the family that sees one IP version only.
func FamilyOf(version subnet.Family) Family { return [...]Family{IP, IP6}[version] }

// EtherTypeOf returns the type of the frames that carry an IP version.
func EtherTypeOf(version subnet.Family) uint16 {
	return [...]uint16{unix.ETH_P_IP, unix.ETH_P_IPV6}[version]
}

func (f Family) String() string {
	return map[Family]string{Inet: "inet", Bridge: "bridge", IP: "ip", IP6: "ip6"}[f]
}

// An ID names a table.
type ID struct {
	Family Family
	Name   string
}

func (id ID) String() string { return id.Family.String() + " " + id.Name }

func (id ID) table() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamily(id.Family), Name: id.Name}
}

// A Ruleset is the content of a table. A named counter exists while a rule uses it.
type Ruleset struct {
	Chains map[string]Chain
	Sets   map[string]Set
}

// A Chain is a list of rules. Without a Hook, only a jump reaches it.
type Chain struct {
	Hook  Hook
	Rules []Rule
}

// Equal reports whether two chains do the same.
func (c Chain) Equal(other Chain) bool {
	return c.Hook == other.Hook && slices.EqualFunc(c.Rules, other.Rules, Rule.Equal)
}

// A Point is a place on a packet's way through the kernel.
type Point uint8

// The points, numbered as the kernel does.
const (
	Prerouting Point = iota
	Input
	Forward
	Output
	Postrouting
)

func (p Point) String() string {
	return [...]string{"prerouting", "input", "forward", "output", "postrouting"}[p]
}

// A Hook attaches a chain to a Point. Lower priorities run first, and a packet
// that no rule decides on is accepted.
type Hook struct {
	kind     nftables.ChainType
	point    Point
	priority int32
}

// Filter returns a hook that sees every packet.
func Filter(point Point, priority int32) Hook { return Hook{nftables.ChainTypeFilter, point, priority} }

// NAT returns a hook that sees the first packet of each connection, unless an
// earlier one has translated it.
func NAT(point Point, priority int32) Hook { return Hook{nftables.ChainTypeNAT, point, priority} }

// A Set holds keys, or maps them to verdicts.
type Set struct {
	// Key is a field, or a Concat of fields, of the type that is looked up.
	Key Field
	// Interval lets elements hold prefixes and ranges. Those of a plain set with
	// a single field may overlap, and a change rewrites that whole set. All
	// others must be disjoint.
	Interval bool
	// Verdicts makes it a verdict map, whose elements are made with Element.To.
	Verdicts bool
	// Counters gives each element a counter of its matches.
	Counters bool
	// Timeout makes it a set that rules fill, with Field.Record.
	Timeout time.Duration
	// Expires lets elements be Expiring.
	Expires bool
	// Size, if given, is the most elements that it holds. Without a Timeout, the
	// kernel then takes a fixed hash table, which is faster.
	Size uint32

	// Source, if given, yields all the elements of a plain set in place of Elements,
	// so that a Table need not store them. Table.Add and Table.Remove must then be
	// told of exactly the changes to what it yields.
	Source   iter.Seq[Element]
	Elements []Element
}

// declaration is all that cannot change while the set exists.
func (s Set) declaration() string {
	text := "type " + s.Key.datatype().Name
	if s.Verdicts {
		text += " : verdict"
	}
	if s.Interval {
		text += "; flags interval"
	}
	if s.Timeout != 0 {
		text += fmt.Sprintf("; flags dynamic,timeout; timeout %.0fs", s.Timeout.Seconds())
	}
	if s.Expires {
		text += "; flags timeout"
	}
	if s.Size != 0 {
		text += fmt.Sprintf("; size %d", s.Size)
	}
	if s.Counters {
		text += "; counter"
	}
	return text
}

// String returns the ruleset in the syntax of nft, sorted by name.
func (r Ruleset) String() string {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(r.Sets)) {
		set, keyword := r.Sets[name], "set"
		if set.Verdicts {
			keyword = "map"
		}
		fmt.Fprintf(&text, "%s %s {\n\t%s\n", keyword, name, set.declaration())
		var elements []string
		for _, element := range slices.SortedFunc(slices.Values(set.Elements), compareElements) {
			elements = append(elements, element.format(set.Key))
		}
		if len(elements) > 0 {
			fmt.Fprintf(&text, "\telements = { %s }\n", strings.Join(slices.Compact(elements), ", "))
		}
		text.WriteString("}\n")
	}
	for _, name := range slices.Sorted(maps.Keys(r.Chains)) {
		chain := r.Chains[name]
		fmt.Fprintf(&text, "chain %s {\n", name)
		if hook := chain.Hook; hook != (Hook{}) {
			fmt.Fprintf(&text, "\ttype %s hook %s priority %d;\n", hook.kind, hook.point, hook.priority)
		}
		for _, rule := range chain.Rules {
			fmt.Fprintf(&text, "\t%s\n", rule)
		}
		text.WriteString("}\n")
	}
	return text.String()
}
