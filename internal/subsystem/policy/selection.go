package policy

import (
	"maps"
	"net/netip"
	"slices"
)

// A Selection is the groups that some rules use. They are empty or partial until
// Fill has finished, and a Membership keeps them up to date until they are released.
type Selection struct {
	membership *Membership
	groups     []*trackedGroup

	// unfilled holds the groups that were not full yet, and index finds them.
	unfilled []*trackedGroup
	index    groupIndex
	// What Fill has yet to look at.
	namespaces []string
	addresses  []netip.Addr
}

// Select starts the use of some groups.
func (m *Membership) Select(groups []*Group) *Selection {
	s := &Selection{membership: m}
	seen := map[*trackedGroup]bool{}
	for _, group := range groups {
		if tracked := m.track(group); !seen[tracked] {
			seen[tracked] = true
			tracked.users++
			s.groups = append(s.groups, tracked)
		}
	}
	return s
}

// Members counts the members of all its groups.
func (s *Selection) Members() (count int) {
	for _, group := range s.groups {
		count += group.members
	}
	return count
}

// Fill finds members until the budget is spent, and reports whether it has found them all.
func (s *Selection) Fill(budget *Budget) (done bool) {
	if s.index == nil {
		s.start()
	}
	for len(s.addresses)+len(s.namespaces) > 0 {
		switch {
		case *budget <= 0:
			return false
		case len(s.addresses) > 0:
			*budget -= s.membership.evaluate(s.addresses[0], s.index, false)
			s.addresses = s.addresses[1:]
		default:
			*budget -= s.expand(s.namespaces[0])
			s.namespaces = s.namespaces[1:]
		}
	}
	for _, group := range s.unfilled {
		group.filled = true
	}
	*s = Selection{membership: s.membership, groups: s.groups}
	return true
}

// start lists what there is to look at. Whatever arrives later is Update's work.
func (s *Selection) start() {
	c := s.membership.cluster
	s.index = groupIndex{}
	for _, group := range s.groups {
		if !group.filled {
			s.unfilled = append(s.unfilled, group)
			s.index.add(group)
		}
	}
	if len(s.unfilled) == 0 {
		return
	}
	s.namespaces, s.addresses = slices.Collect(maps.Keys(c.pods)), slices.Collect(maps.Keys(c.local))
	if slices.ContainsFunc(s.unfilled, func(group *trackedGroup) bool { return len(group.nodes) > 0 }) {
		s.addresses = slices.AppendSeq(s.addresses, maps.Keys(c.nodesByAddress))
	}
}

// fewSelectors is how many are quicker to try on a pod than to look up in an index.
const fewSelectors = 8

// expand lists the addresses of a namespace's pods, less some that cannot be members.
func (s *Selection) expand(name string) (cost Budget) {
	c := s.membership.cluster
	namespace, everyPod := c.namespaces[name], false
	var selectors []Selector
	for _, group := range s.unfilled {
		everyPod = everyPod || group.isPort() || group.Group == KnownPods
		cost += Budget(len(group.pods))
		for i := range group.pods {
			if len(selectors) <= fewSelectors && group.pods[i].selectsNamespace(name, namespace) {
				selectors = append(selectors, group.pods[i].Pods)
			}
		}
	}
	if everyPod = everyPod || len(selectors) > fewSelectors; !everyPod && len(selectors) == 0 {
		return cost
	}
	for _, pod := range c.pods[name] {
		if everyPod || slices.ContainsFunc(selectors, func(s Selector) bool { return s.Matches(pod.Labels) }) {
			s.addresses = append(s.addresses, pod.Addresses...)
		}
	}
	return cost + Budget(len(c.pods[name])*len(selectors))
}
