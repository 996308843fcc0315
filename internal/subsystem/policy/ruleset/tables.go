// Package ruleset turns a policy.Plan into nftables.
//
// An inet table filters connections by their addresses. A bridge table, which
// unlike the first can see a pod's port, makes sure that those addresses are true.
package ruleset

import (
	"iter"
	"slices"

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

// stepBudget is about 2,000 members, or ten milliseconds. Larger transactions cost more for each.
const stepBudget policy.Budget = 200_000

// Tables keeps both tables in step with a plan. It belongs to one goroutine.
//
// A large change goes in over several steps, each a Describe and a Commit, and
// between them the plan may change. Only the first rules go in whole.
type Tables struct {
	inet, bridge *nft.Table
	audit        bool
	stepBudget   policy.Budget
	maxMembers   int
	resolved     func(set string) iter.Seq[nft.Element]

	// version was made in versionSecond, and outdated says that the rules have changed since.
	version       Version
	versionSecond int64
	outdated      bool

	description
}

// A description is what is known of the tables since they were last cleared.
type description struct {
	cluster    *policy.Cluster
	plan       *policy.Plan
	membership *policy.Membership
	// committed says that the kernel has had this description's rules.
	committed bool

	store *store
	parts map[partKey]*part
	// unwritten holds, by namespace, the parts that the plan is waiting for.
	unwritten map[string][]*part
	// unused holds the groups of parts that have gone.
	unused []*policy.Selection

	profiles profiles
	// frame is the inet table but for the store's objects and the groups' sets.
	frame nft.Ruleset
	// switchDue says that the profiles and the frame are behind the plan or its parts.
	switchDue bool
}

// NewTables returns empty tables. The kernel's stay as they are until the first
// Commit. With audit they count, and drop nothing.
func NewTables(conn *nft.Conn, repairs *journal.Journal, audit bool) *Tables {
	t := &Tables{
		inet: conn.Table(InetTable, repairs), bridge: conn.Table(BridgeTable, repairs),
		audit: audit, stepBudget: stepBudget, maxMembers: policy.MaxMembers,
	}
	t.inet.RepairAtOnce, t.bridge.RepairAtOnce = true, true
	return t
}

// Clear describes no tables at all.
func (t *Tables) Clear() {
	t.inet.Replace(nft.Ruleset{})
	t.bridge.Replace(nft.Ruleset{})
	t.description = description{}
}

// Describe takes a step towards a plan, with the members that its groups have in
// the cluster after SetLocal. If it finds a policy too large, it has the cluster
// isolate that one and returns false: compile again, and repeat the call.
func (t *Tables) Describe(cluster *policy.Cluster, plan *policy.Plan) (planHolds bool) {
	if cluster != t.cluster || plan.Subnets != t.plan.Subnets || !slices.Equal(plan.PodNetworks, t.plan.PodNetworks) {
		t.start(cluster, plan)
	}
	if plan != t.plan {
		t.plan, t.switchDue = plan, true
		t.addParts()
	}
	for t.Pending() {
		t.membership.Release(t.unused...)
		t.unused = nil
		t.membership.Update(t.stepBudget)
		t.writeParts()
		if t.isolateOversized() {
			return false
		}
		if t.switchDue {
			t.switchProfiles()
		}
		if t.committed {
			break
		}
		t.switchFrame()
	}
	return true
}

// Pending reports whether another step has work.
func (t *Tables) Pending() bool {
	return t.plan != nil && (t.switchDue || len(t.unwritten)+len(t.unused) > 0 || t.membership.Pending())
}

// Commit writes what changed, and repairs what others changed. An address loses
// its rights before it is released from its port.
func (t *Tables) Commit() error {
	if t.switchDue && t.store.added {
		// To a packet that is under way, a chain of the same transaction can look
		// empty, and so would not deny. New chains therefore go in first.
		if err := t.inet.CommitInPieces(); err != nil {
			return err
		}
	}
	t.switchFrame()
	t.advanceVersion()
	if err := t.inet.Commit(); err != nil {
		return err
	}
	if t.committed = t.plan != nil; t.committed {
		t.store.added = false
	}
	return t.bridge.Commit()
}

func (t *Tables) start(cluster *policy.Cluster, plan *policy.Plan) {
	t.Clear()
	t.cluster, t.parts, t.store = cluster, map[partKey]*part{}, &store{table: t.inet, objects: map[string]*object{}}
	families := familiesOf(plan)
	t.membership = policy.NewMembership(cluster, func(member policy.Member, joined bool) {
		switch set, element := setOf(member), elementOf(member); {
		case !slices.Contains(families, subnet.FamilyOf(member.Addr)):
		case joined:
			t.inet.Add(set, element)
		default:
			t.inet.Remove(set, element)
		}
	})
	for _, family := range families {
		key := nft.Concat(nft.Constant(0), nft.Dest(family))
		t.putMemberSet(memberSet(family), key)
		t.putMemberSet(namedPortSet(family), nft.Concat(key, nft.DestPort))
	}
}

func (t *Tables) putMemberSet(name string, key nft.Field) {
	t.inet.PutSet(name, nft.Set{Key: key, Source: func(yield func(nft.Element) bool) {
		t.membership.All(func(member policy.Member) bool {
			if setOf(member) != name {
				return true
			}
			return yield(elementOf(member))
		})
	}})
}

func setOf(member policy.Member) string {
	if member.Port != 0 {
		return namedPortSet(subnet.FamilyOf(member.Addr))
	}
	return memberSet(subnet.FamilyOf(member.Addr))
}

func elementOf(member policy.Member) nft.Element {
	if member.Port != 0 {
		return nft.Key(nft.Number(member.Tag), nft.Addr(member.Addr), nft.Port(member.Port))
	}
	return nft.Key(nft.Number(member.Tag), nft.Addr(member.Addr))
}

// switchFrame describes the way to each pod's profile, if that is due.
func (t *Tables) switchFrame() {
	if !t.switchDue {
		return
	}
	next := inet(t.plan, t.profiles, t.version, t.audit)
	for name := range t.frame.Chains {
		if _, kept := next.Chains[name]; !kept {
			t.inet.DeleteChain(name)
		}
	}
	for name := range t.frame.Sets {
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
	t.bridge.Replace(Bridge(t.plan, t.audit))
	t.frame, t.switchDue = next, false
	t.removeUnused()
}
