package policy

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"

	"go4.org/netipx"

	"twill/subnet"
)

// A Tier is a step in a connection's evaluation. Lower ones come first.
type Tier int8

// The tiers.
const (
	AdminTier Tier = iota - 1
	NetworkPolicyTier
	BaselineTier
)

// Tiers lists every Tier, in order.
var Tiers = [...]Tier{AdminTier, NetworkPolicyTier, BaselineTier}

// InTier returns those of some policies, in the order of evaluation, that are in one tier.
func InTier(ordered []*Policy, tier Tier) []*Policy {
	start := func(tier Tier) int {
		return sort.Search(len(ordered), func(i int) bool { return ordered[i].Tier >= tier })
	}
	return ordered[start(tier):start(tier+1)]
}

func (t Tier) String() string { return [...]string{"Admin", "NetworkPolicy", "Baseline"}[t-AdminTier] }

// An Action is what a rule does with a connection that it matches.
type Action uint8

// The actions. Pass skips the rest of the rule's tier.
const (
	Accept Action = iota
	Deny
	Pass
)

func (a Action) String() string { return [...]string{"Accept", "Deny", "Pass"}[a] }

// The limits on one policy. The first bounds its rules in the kernel, and the
// second, for one direction, the set elements that its selectors need.
const (
	MaxEntries = 50_000
	MaxMembers = 4_000_000
)

// A Policy is a NetworkPolicy or, with no Namespace, a ClusterNetworkPolicy.
type Policy struct {
	Namespace, Name string
	Tier            Tier
	// Priority orders the policies of a tier, lowest first.
	Priority int32
	Subject  PodSelector
	// Applies says, by Direction, whether the policy has any effect. A
	// NetworkPolicy then isolates its pods.
	Applies [2]bool
	Rules   [2][]Rule
	// Fault, if not empty, says why the policy allows less than it was meant to. It follows the name in a sentence.
	Fault string
}

func (p *Policy) String() string {
	if p.Namespace == "" {
		return p.Name
	}
	return p.Namespace + "/" + p.Name
}

// Compare orders policies for evaluation. The API leaves the order of equal priorities open.
func Compare(a, b *Policy) int {
	return cmp.Or(cmp.Compare(a.Tier, b.Tier), cmp.Compare(a.Priority, b.Priority), strings.Compare(a.Name, b.Name))
}

// Title names the policy with its kind, or its tier.
func (p *Policy) Title() string {
	if p.Tier == NetworkPolicyTier {
		return "policy " + p.String()
	}
	return fmt.Sprintf("%s policy %s", p.Tier, p)
}

// RuleName says where a rule is in the policy, and what it is called.
func (p *Policy) RuleName(direction Direction, n int) string {
	place := fmt.Sprintf("spec.%s[%d]", direction, n)
	if name := p.Rules[direction][n].Name; name != "" {
		return fmt.Sprintf("%s %q", place, name)
	}
	return place
}

// The rules that match every connection, and none.
var (
	denyAll      = Rule{Action: Deny, AnyPeer: true, AnyPort: true}
	matchNothing = Rule{Action: Accept}
)

// isolating returns the policy as one that allows nothing.
func (p *Policy) isolating(fault string) *Policy {
	closed := *p
	closed.Fault, closed.Rules = fault+"; until then it allows nothing, and its pods stay isolated", [2][]Rule{}
	for direction, applies := range p.Applies {
		if applies && p.Tier != NetworkPolicyTier {
			closed.Rules[direction] = []Rule{denyAll}
		}
	}
	return &closed
}

// Groups returns those that the rules of one direction refer to.
func (p *Policy) Groups(direction Direction) (groups []*Group) {
	for i := range p.Rules[direction] {
		rule := &p.Rules[direction][i]
		groups = append(append(groups, rule.Peers...), rule.NamedPorts...)
		if rule.UnknownPods {
			groups = append(groups, KnownPods)
		}
	}
	if p.PassesPods(direction) {
		groups = append(groups, KnownPods)
	}
	return groups
}

// PassesPods reports whether an egress rule of the Admin tier passes pods that it selects.
func (p *Policy) PassesPods(direction Direction) bool {
	return p.Tier == AdminTier && direction == Egress && slices.ContainsFunc(p.Rules[direction], func(r Rule) bool { return r.Action == Pass && r.hasPods })
}

// UncertainPass returns the first of a pod's Admin policies to pass pods, if a later rule accepts
// addresses of the pod networks. A pod that is not known yet would miss the one and match
// the other, and so escape the later tiers. Its address is therefore denied at that policy.
func UncertainPass(admin []*Policy, direction Direction, networks subnet.Networks) (passing *Policy) {
	for _, p := range admin {
		for i := range p.Rules[direction] {
			switch rule := &p.Rules[direction][i]; {
			case passing == nil && rule.Action == Pass && rule.hasPods:
				passing = p
			case passing != nil && rule.Action == Accept && slices.ContainsFunc(networks, rule.Blocks.OverlapsPrefix):
				return passing
			}
		}
	}
	return nil
}

// A Rule matches the connections that have one of its peers and one of its ports.
type Rule struct {
	Name   string
	Action Action

	AnyPeer bool
	Peers   []*Group
	// Blocks holds what remains of every ipBlock after its exceptions.
	Blocks netipx.IPSet
	// Domains match the addresses that the cluster's DNS gave the pod for their names.
	Domains []Domain
	// UnknownPods matches the addresses of the pod networks that are not KnownPods,
	// such as that of a new pod on another node. Any selector may turn out to match one.
	UnknownPods bool
	// hasPods says that a ClusterNetworkPolicy's rule selects pods.
	hasPods bool

	AnyPort    bool
	Ports      []PortRange
	NamedPorts []*Group
}

// A PortRange includes both its ends.
type PortRange struct {
	Protocol    Protocol
	First, Last uint16
}
