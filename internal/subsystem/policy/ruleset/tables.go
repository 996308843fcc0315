// Package ruleset turns a policy.Plan into nftables.
//
// An inet table filters connections by their addresses. A bridge table, which
// unlike the first can see a pod's port, makes sure that those addresses are true.
package ruleset

import (
	"cmp"
	"errors"

	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// The tables.
var (
	InetTable   = nft.ID{Family: nft.Inet, Name: "twill-policy"}
	BridgeTable = nft.ID{Family: nft.Bridge, Name: "twill-policy"}
)

// Tables keeps both tables in step with a plan. It belongs to one goroutine.
type Tables struct {
	inet, bridge *nft.Table
	audit        bool

	cluster    *policy.Cluster
	plan       *policy.Plan
	membership policy.Membership
	// The inet table has three parts: what each plan writes anew, the rules of
	// each policy by direction, and the groups' sets, which the membership fills.
	verdicts nft.Ruleset
	rules    [2]map[*policy.Policy]nft.Ruleset
	groups   map[string]groupSets
}

// NewTables returns empty tables. The kernel's stay as they are until the first
// Commit. With audit they count, and drop nothing.
func NewTables(conn *nft.Conn, repairs *journal.Journal, audit bool) *Tables {
	return &Tables{inet: conn.Table(InetTable, repairs), bridge: conn.Table(BridgeTable, repairs), audit: audit}
}

// Clear describes no tables at all.
func (t *Tables) Clear() {
	t.inet.Replace(nft.Ruleset{})
	t.bridge.Replace(nft.Ruleset{})
	*t = Tables{inet: t.inet, bridge: t.bridge, audit: t.audit}
}

// Describe describes a plan, with the members that its groups have in the
// cluster, after SetLocal. With the same plan as before it only updates members.
func (t *Tables) Describe(cluster *policy.Cluster, plan *policy.Plan) {
	if cluster != t.cluster || plan.Subnets != t.plan.Subnets {
		t.Clear()
		t.cluster, t.groups = cluster, map[string]groupSets{}
		t.rules = [2]map[*policy.Policy]nft.Ruleset{{}, {}}
	}
	if plan != t.plan {
		t.plan = plan
		t.bridge.Replace(Bridge(plan, t.audit))
		verdicts := Inet(plan, t.audit)
		t.replacePart(t.verdicts, verdicts)
		t.verdicts = verdicts
		t.declareRules()
		t.declareGroups()
	} else if !cluster.Dirty() {
		return
	}
	t.membership.Update(cluster, plan.Groups, t.changeMember)
}

// Commit writes what changed, and repairs what others changed. An address loses
// its rights before it is released from its port.
func (t *Tables) Commit() error {
	err := t.inet.Commit()
	if err != nil && !errors.Is(err, journal.ErrBackingOff) {
		return err
	}
	return cmp.Or(t.bridge.Commit(), err)
}

// declareRules writes out only the policies that are new to the node, so that
// a pod's arrival doesn't cost those of all its neighbours.
func (t *Tables) declareRules() {
	for _, direction := range policy.Directions {
		wanted, declared := t.plan.Policies[direction], t.rules[direction]
		for p, rules := range declared {
			if !wanted[p] {
				t.replacePart(rules, nft.Ruleset{})
				delete(declared, p)
			}
		}
		for p := range wanted {
			if _, found := declared[p]; !found {
				declared[p] = rulesOf(t.plan, p, direction)
				t.replacePart(nft.Ruleset{}, declared[p])
			}
		}
	}
}

// replacePart replaces some of the inet table's chains and sets with others.
func (t *Tables) replacePart(last, next nft.Ruleset) {
	for name := range last.Chains {
		if _, kept := next.Chains[name]; !kept {
			t.inet.DeleteChain(name)
		}
	}
	for name := range last.Sets {
		if _, kept := next.Sets[name]; !kept {
			t.inet.DeleteSet(name)
		}
	}
	for name, chain := range next.Chains {
		t.inet.PutChain(name, chain)
	}
	for name, set := range next.Sets {
		t.inet.PutSet(name, set)
	}
}

// groupSets names a group's set in each family that is in use.
type groupSets [2]string

func (t *Tables) declareGroups() {
	for key, sets := range t.groups {
		if t.plan.Groups[key] == nil {
			for _, family := range familiesOf(t.plan) {
				t.inet.DeleteSet(sets[family])
			}
			delete(t.groups, key)
		}
	}
	for key, group := range t.plan.Groups {
		if _, declared := t.groups[key]; declared {
			continue
		}
		var sets groupSets
		for _, family := range familiesOf(t.plan) {
			sets[family] = groupSet(group, family)
			t.inet.PutSet(sets[family], nft.Set{Key: groupKey(group, family), Grows: true})
		}
		t.groups[key] = sets
	}
}

func (t *Tables) changeMember(change policy.MemberChange) {
	set := t.groups[change.Group.Key][subnet.FamilyOf(change.Addr)]
	if set == "" {
		return
	}
	element := addressKey(change.Addr)
	if change.Group.IsPort() {
		element = nft.Key(nft.Addr(change.Addr), nft.Port(change.Port))
	}
	if change.Joined {
		t.inet.Add(set, element)
	} else {
		t.inet.Remove(set, element)
	}
}
