// Package prefixset aggregates a changing set of prefixes. Nodes get their subnets
// in order, so thousands of them make a handful of ranges.
package prefixset

import (
	"iter"
	"net/netip"
	"slices"

	"github.com/gaissmai/bart"
)

// A Set holds prefixes, which may overlap, and the fewest ranges that cover the
// same addresses. Its zero value is empty.
type Set struct {
	members, ranges bart.Lite
	// changed holds true for each range that came since the last Take, and false for each that went.
	changed map[netip.Prefix]bool
}

// Add adds a prefix.
func (s *Set) Add(p netip.Prefix) {
	p = p.Masked()
	s.members.Insert(p)
	s.cover(p)
}

// Remove undoes Add.
func (s *Set) Remove(p netip.Prefix) {
	if p = p.Masked(); !s.members.Get(p) {
		return
	}
	if s.members.Delete(p); s.members.LookupPrefix(p) {
		return // A wider member has its addresses.
	}
	whole, _ := s.ranges.LookupPrefixLPM(p)
	s.put(whole, false)
	for part := p; part != whole; part = parent(part) {
		s.put(sibling(part), true)
	}
	for narrower := range s.members.Subnets(p) {
		s.cover(narrower)
	}
}

// Ranges yields the ranges, in order.
func (s *Set) Ranges() iter.Seq[netip.Prefix] { return s.ranges.AllSorted() }

// Take returns how the ranges have changed since the last call.
func (s *Set) Take() (added, removed []netip.Prefix) {
	for p, present := range s.changed {
		if present {
			added = append(added, p)
		} else {
			removed = append(removed, p)
		}
	}
	s.changed = nil
	return added, removed
}

func (s *Set) cover(p netip.Prefix) {
	if s.ranges.LookupPrefix(p) {
		return
	}
	for _, narrower := range slices.Collect(s.ranges.Subnets(p)) {
		s.put(narrower, false)
	}
	for ; p.Bits() > 0 && s.ranges.Get(sibling(p)); p = parent(p) {
		s.put(sibling(p), false)
	}
	s.put(p, true)
}

func (s *Set) put(p netip.Prefix, present bool) {
	if present {
		s.ranges.Insert(p)
	} else {
		s.ranges.Delete(p)
	}
	if _, undone := s.changed[p]; undone {
		delete(s.changed, p)
		return
	}
	if s.changed == nil {
		s.changed = map[netip.Prefix]bool{}
	}
	s.changed[p] = present
}

func parent(p netip.Prefix) netip.Prefix { return netip.PrefixFrom(p.Addr(), p.Bits()-1).Masked() }

// sibling returns the other half of a prefix's parent.
func sibling(p netip.Prefix) netip.Prefix {
	bytes, last := p.Addr().AsSlice(), p.Bits()-1
	bytes[last/8] ^= 0x80 >> (last % 8)
	addr, _ := netip.AddrFromSlice(bytes)
	return netip.PrefixFrom(addr, p.Bits())
}
