package policy

import (
	"maps"
	"net/netip"
)

// Members holds a group's addresses. For a named port, each has the port's number.
type Members map[netip.Addr]uint16

// A Membership keeps the members of a plan's groups. A change to one pod costs a
// look at each group, not at each pod.
type Membership struct {
	members map[string]Members
}

// A MemberChange is an address joining or leaving a group.
type MemberChange struct {
	Group  *Group
	Addr   netip.Addr
	Port   uint16
	Joined bool
}

// Update applies the cluster's changes to the groups in use, and reports each
// change of a member. A new group starts empty, and one that is no longer used is
// dropped with no report. A cluster can have only one Membership.
func (r *Membership) Update(cluster *Cluster, groups map[string]*Group, report func(MemberChange)) {
	if r.members == nil {
		r.members = map[string]Members{}
	}
	maps.DeleteFunc(r.members, func(key string, _ Members) bool { return groups[key] == nil })

	var current []groupUpdate
	for key, group := range groups {
		members, known := r.members[key]
		if !known {
			members = Members{}
			r.members[key] = members
		}
		if entry := (groupUpdate{cluster, group, members, report}); !known || entry.namespacesChanged() {
			entry.reevaluateAll()
		} else {
			current = append(current, entry)
		}
	}
	for addr := range cluster.dirtyAddresses {
		owners := cluster.owners(addr)
		for _, entry := range current {
			entry.reevaluate(addr, owners)
		}
	}
	// New maps, since clear would keep the room that a whole list took.
	cluster.dirtyAddresses, cluster.dirtyNamespaces = map[netip.Addr]struct{}{}, map[string]*Namespace{}
}

// A groupUpdate is one group during an Update.
type groupUpdate struct {
	cluster *Cluster
	group   *Group
	members Members
	report  func(MemberChange)
}

func (r groupUpdate) namespacesChanged() bool {
	for name, old := range r.cluster.dirtyNamespaces {
		if r.group.selectsNamespace(name, old) != r.group.selectsNamespace(name, r.cluster.namespaces[name]) {
			return true
		}
	}
	return false
}

// reevaluateAll checks every address that is or could be a member.
func (r groupUpdate) reevaluateAll() {
	for addr := range r.members {
		r.reevaluate(addr, r.cluster.owners(addr))
	}
	for addr, owners := range r.cluster.local {
		r.reevaluate(addr, owners)
	}
	for name, pods := range r.cluster.pods {
		if !r.group.selectsNamespace(name, r.cluster.namespaces[name]) {
			continue
		}
		for _, pod := range pods {
			if _, selected := r.group.selectsPod(pod); selected {
				for _, addr := range pod.Addresses {
					r.reevaluate(addr, r.cluster.owners(addr))
				}
			}
		}
	}
}

func (r groupUpdate) reevaluate(addr netip.Addr, owners []*Pod) {
	oldPort, was := r.members[addr]
	port, is := r.cluster.membership(r.group, owners)
	if was == is && oldPort == port {
		return
	}
	if was {
		delete(r.members, addr)
		r.report(MemberChange{Group: r.group, Addr: addr, Port: oldPort})
	}
	if is {
		r.members[addr] = port
		r.report(MemberChange{Group: r.group, Addr: addr, Port: port, Joined: true})
	}
}
