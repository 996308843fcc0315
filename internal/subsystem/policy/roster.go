package policy

import (
	"maps"
	"net/netip"
)

// Members holds a group's addresses. For a named port, each has the port's number.
type Members map[netip.Addr]uint16

// A Roster keeps the members of a plan's groups. A change to one pod costs a
// look at each group, not at each pod.
type Roster struct {
	members map[string]Members
}

// A Move is an address joining or leaving a group.
type Move struct {
	Group  *Group
	Addr   netip.Addr
	Port   uint16
	Joined bool
}

// Update catches up with the cluster and the groups in use, and reports each
// move. A group that is new starts empty; one that is no longer used goes
// without a word. A cluster can have only one roster.
func (r *Roster) Update(cluster *Cluster, groups map[string]*Group, report func(Move)) {
	if r.members == nil {
		r.members = map[string]Members{}
	}
	maps.DeleteFunc(r.members, func(key string, _ Members) bool { return groups[key] == nil })

	var current []roll
	for key, group := range groups {
		members, known := r.members[key]
		if !known {
			members = Members{}
			r.members[key] = members
		}
		if entry := (roll{cluster, group, members, report}); !known || entry.namespacesChanged() {
			entry.recount()
		} else {
			current = append(current, entry)
		}
	}
	for addr := range cluster.touchedAddresses {
		holders := cluster.holders(addr)
		for _, entry := range current {
			entry.review(addr, holders)
		}
	}
	// New maps, since clear would keep the room that a whole list took.
	cluster.touchedAddresses, cluster.touchedNamespaces = map[netip.Addr]struct{}{}, map[string]*Namespace{}
}

// A roll is one group during an Update.
type roll struct {
	cluster *Cluster
	group   *Group
	members Members
	report  func(Move)
}

func (r roll) namespacesChanged() bool {
	for name, old := range r.cluster.touchedNamespaces {
		if r.group.drawsOn(name, old) != r.group.drawsOn(name, r.cluster.namespaces[name]) {
			return true
		}
	}
	return false
}

// recount reviews every address that is or could be a member.
func (r roll) recount() {
	for addr := range r.members {
		r.review(addr, r.cluster.holders(addr))
	}
	for addr, holders := range r.cluster.local {
		r.review(addr, holders)
	}
	for name, pods := range r.cluster.pods {
		if !r.group.drawsOn(name, r.cluster.namespaces[name]) {
			continue
		}
		for _, pod := range pods {
			if _, admitted := r.group.admits(pod); admitted {
				for _, addr := range pod.Addresses {
					r.review(addr, r.cluster.holders(addr))
				}
			}
		}
	}
}

func (r roll) review(addr netip.Addr, holders []*Pod) {
	oldPort, was := r.members[addr]
	port, is := r.cluster.membership(r.group, holders)
	if was == is && oldPort == port {
		return
	}
	if was {
		delete(r.members, addr)
		r.report(Move{Group: r.group, Addr: addr, Port: oldPort})
	}
	if is {
		r.members[addr] = port
		r.report(Move{Group: r.group, Addr: addr, Port: port, Joined: true})
	}
}
