package policy

import (
	"encoding/binary"
	"net/netip"
	"slices"
)

// A Budget bounds one step of work. Its unit is about what it costs to try a selector on a pod.
type Budget int

// What other work costs, in the agent and the kernel together.
const (
	addressCost Budget = 10
	memberCost  Budget = 100
)

// A Member is an address in a group.
type Member struct {
	// Tag stands for the group.
	Tag  uint32
	Addr netip.Addr
	// Port is the number of a named port, and zero in any other group.
	Port uint16
}

// A Membership keeps the members of the groups in use, in steps of bounded cost.
// A step applies all of a change to one address or none of it, so the groups never
// show an address half as it was. A cluster can have only one Membership.
type Membership struct {
	cluster *Cluster
	report  func(member Member, joined bool)

	groups map[groupKey]*trackedGroup
	// tags holds those of the groups that have users or members.
	tags  map[uint32]bool
	index groupIndex
	of    map[netip.Addr][]groupPort

	// Addresses to evaluate again: their namespace changed, or they are in a group with no users.
	relabelled, released addressSet
	// evaluation numbers the calls of evaluate, and matched is its scratch space.
	evaluation uint64
	matched    []*trackedGroup
}

type trackedGroup struct {
	*Group
	tag            uint32
	users, members int
	filled         bool
	// matchedIn is the last evaluation that found the address to be a member, with port.
	matchedIn uint64
	port      uint16
}

type groupPort struct {
	group *trackedGroup
	port  uint16
}

// NewMembership returns one with no groups. It reports each change of a member.
func NewMembership(cluster *Cluster, report func(member Member, joined bool)) *Membership {
	return &Membership{
		cluster: cluster, report: report,
		groups: map[groupKey]*trackedGroup{}, tags: map[uint32]bool{}, index: groupIndex{}, of: map[netip.Addr][]groupPort{},
	}
}

// Tag returns the number that stands for a group in use.
func (m *Membership) Tag(group *Group) uint32 { return m.groups[group.key].tag }

// All yields every member that was reported.
func (m *Membership) All(yield func(Member) bool) {
	for addr, groups := range m.of {
		for _, in := range groups {
			if !yield(Member{in.group.tag, addr, in.port}) {
				return
			}
		}
	}
}

func (m *Membership) track(group *Group) *trackedGroup {
	tracked := m.groups[group.key]
	if tracked == nil {
		// The tag follows from the definition, so that a restart writes the same rules.
		tracked = &trackedGroup{Group: group, tag: binary.BigEndian.Uint32(group.key[:])}
		for m.tags[tracked.tag] {
			tracked.tag++
		}
		m.groups[group.key], m.tags[tracked.tag] = tracked, true
		m.index.add(tracked)
	}
	return tracked
}

// Release ends the use of some selections. Update then empties the groups that no other uses.
func (m *Membership) Release(selections ...*Selection) {
	var unused []*trackedGroup
	members := 0
	for _, selection := range selections {
		for _, group := range selection.groups {
			if group.users--; group.users == 0 {
				unused, members = append(unused, group), members+group.members
				delete(m.groups, group.key)
				m.freeTag(group)
			}
		}
	}
	m.index.removeUnused(unused)
	if members == 0 {
		return
	}
	for addr, groups := range m.of {
		if slices.ContainsFunc(groups, func(in groupPort) bool { return in.group.users == 0 }) {
			m.released.add(addr)
		}
	}
}

func (m *Membership) freeTag(group *trackedGroup) {
	if group.users == 0 && group.members == 0 {
		delete(m.tags, group.tag)
	}
}

// Pending reports whether Update has work.
func (m *Membership) Pending() bool {
	return m.cluster.Dirty() || len(m.relabelled)+len(m.released) > 0
}

// Update applies the cluster's changes. Local addresses are never put off, and
// each other kind of work has a budget of its own, so that none starves another.
func (m *Membership) Update(budget Budget) {
	c := m.cluster
	for name := range c.dirtyNamespaces {
		for _, pod := range c.pods[name] {
			m.relabelled.add(pod.Addresses...)
		}
	}
	for addr, owners := range c.local {
		if c.dirtyNamespaces[owners[0].Namespace] {
			c.dirtyLocal.add(addr)
		}
	}
	c.dirtyNamespaces = nil
	for addr := range c.dirtyLocal {
		m.evaluate(addr, m.index, true)
	}
	c.dirtyLocal = nil
	for _, queue := range []*addressSet{&c.dirtyAddresses, &m.relabelled, &m.released} {
		left := budget
		for addr := range *queue {
			delete(*queue, addr)
			if left -= m.evaluate(addr, m.index, true); left <= 0 {
				break
			}
		}
		if len(*queue) == 0 {
			*queue = nil // An emptied map keeps its room.
		}
	}
}

// evaluate puts an address in the groups of an index that match it. If the index
// is complete, the address also leaves all others.
func (m *Membership) evaluate(addr netip.Addr, index groupIndex, complete bool) (cost Budget) {
	cost = addressCost + m.match(addr, index)
	groups := slices.DeleteFunc(m.of[addr], func(in groupPort) bool {
		matched := in.group.matchedIn == m.evaluation
		if matched && in.port == in.group.port {
			in.group.matchedIn = 0
			return false
		}
		if !matched && !complete {
			return false
		}
		in.group.members--
		m.freeTag(in.group)
		m.report(Member{in.group.tag, addr, in.port}, false)
		cost += memberCost
		return true
	})
	for _, group := range m.matched {
		if group.matchedIn == m.evaluation {
			groups = append(groups, groupPort{group, group.port})
			group.members++
			m.report(Member{group.tag, addr, group.port}, true)
			cost += memberCost
		}
	}
	if len(groups) == 0 {
		delete(m.of, addr)
	} else {
		m.of[addr] = groups
	}
	return cost
}

// match starts an evaluation, and finds the groups of an index that hold an address.
func (m *Membership) match(addr netip.Addr, index groupIndex) (cost Budget) {
	m.evaluation++
	m.matched = m.matched[:0]
	var pod *Pod
	var namespace *Namespace
	owners := m.cluster.Owners(addr)
	if len(owners) > 0 {
		pod, namespace = owners[0], m.cluster.namespaces[owners[0].Namespace]
	}
	index.candidates(pod, namespace, func(entries []indexEntry) {
		cost += Budget(len(entries))
		for _, entry := range entries {
			group := entry.group
			if group.matchedIn == m.evaluation || entry.selector != nil && !entry.selector.selects(pod, namespace) {
				continue
			}
			port, member := uint16(0), true
			if entry.selector == nil || len(owners) > 1 {
				port, member = m.cluster.contains(group.Group, addr)
			}
			if member {
				group.matchedIn, group.port = m.evaluation, port
				m.matched = append(m.matched, group)
			}
		}
	})
	return cost
}

// An addressSet is ready for use when nil.
type addressSet map[netip.Addr]struct{}

func (s *addressSet) add(addresses ...netip.Addr) {
	for _, addr := range addresses {
		if *s == nil {
			*s = addressSet{}
		}
		(*s)[addr] = struct{}{}
	}
}
