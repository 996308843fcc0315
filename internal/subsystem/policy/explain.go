package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"twill/subnet"
)

// A Verdict answers a Query.
type Verdict struct {
	Allowed bool `json:"allowed"`
	// Connection restates the query with addresses and pods' names.
	Connection string `json:"connection"`
	// Egress is decided at the source, and Ingress at the destination. Both must allow.
	Egress  Decision `json:"egress"`
	Ingress Decision `json:"ingress"`
}

// A Decision is the verdict at one end of a connection.
type Decision struct {
	Allowed bool `json:"allowed"`
	// Reason names the policies, and the rule that allows.
	Reason string `json:"reason"`
	// Tier and Policies say what decided, if a policy did: the one whose Rule
	// matched, or all that isolate the pod.
	Tier     string   `json:"tier,omitempty"`
	Policies []string `json:"policies,omitempty"`
	Rule     string   `json:"rule,omitempty"`
}

// Unrestricted answers a query where nothing is isolated, and no pod is known by name.
func Unrestricted(query Query, reason string) (Verdict, error) {
	_, _, err := parsePort(query.Port)
	if _, isName := domainName(query.Destination); !isName {
		err = cmp.Or(err, checkEnd(query.Destination))
	}
	if err := cmp.Or(err, checkEnd(query.Source)); err != nil {
		return Verdict{}, err
	}
	decision := Decision{Allowed: true, Reason: reason}
	connection := fmt.Sprintf("%s -> %s %s", query.Source, query.Destination, query.Port)
	return Verdict{Allowed: true, Connection: connection, Egress: decision, Ingress: decision}, nil
}

// Explain says whether a connection is allowed, and why. fromNode says that its
// source is an address of this node.
func (c *Cluster) Explain(connection Connection, fromNode bool) Verdict {
	service := connection.Protocol.String()
	if connection.Protocol != ICMP {
		service = fmt.Sprintf("%d/%s", connection.Port, service)
	}
	verdict := Verdict{
		Connection: fmt.Sprintf("%s -> %s %s", c.describe(connection.Source), c.describeDestination(connection), service),
		Egress:     c.decide(Egress, connection, fromNode),
		Ingress:    c.decide(Ingress, connection, fromNode),
	}
	verdict.Allowed = verdict.Egress.Allowed && verdict.Ingress.Allowed
	return verdict
}

func (c *Cluster) describe(addr netip.Addr) string {
	if owners := c.Owners(addr); len(owners) == 1 {
		return fmt.Sprintf("%s (%s)", owners[0], addr)
	}
	return addr.String()
}

func (c *Cluster) describeDestination(connection Connection) string {
	switch name := cmp.Or(connection.Name, c.NameOf(connection.Source, connection.Destination)); {
	case name == "":
		return c.describe(connection.Destination)
	case connection.Destination.IsUnspecified():
		return name
	default:
		return fmt.Sprintf("%s (%s)", name, connection.Destination)
	}
}

func (c *Cluster) decide(direction Direction, connection Connection, fromNode bool) Decision {
	own, peer := connection.Destination, connection.Source
	if direction == Egress {
		own, peer = peer, own
	}
	owners := c.Owners(own)
	switch local := c.IsLocal(own); {
	case fromNode && (local || direction == Egress):
		return Decision{Allowed: true, Reason: "the node's own traffic always passes"}
	case len(owners) == 0 && local && subnet.Gateway(c.subnets[subnet.FamilyOf(own)]).Addr().Less(own):
		return Decision{Allowed: false, Reason: fmt.Sprintf("%s has no verdict yet, so it is isolated", own)}
	case own.IsUnspecified() && connection.Name != "":
		return Decision{Allowed: true, Reason: fmt.Sprintf("%s is taken to be outside the cluster", connection.Name)}
	case len(owners) == 0:
		return Decision{Allowed: true, Reason: fmt.Sprintf("%s is not a pod", own)}
	case len(owners) > 1:
		return Decision{Allowed: false, Reason: fmt.Sprintf("%s and %s both list %s; ask on their node", owners[0], owners[1], own)}
	case own == peer:
		return Decision{Allowed: true, Reason: "a pod can always reach itself"}
	case direction == Ingress && slices.Contains(owners[0].NodeAddresses, peer):
		return Decision{Allowed: true, Reason: "traffic from a pod's own node always passes"}
	}
	decision := c.evaluate(owners[0], direction, connection, func(rule *Rule) bool { return c.matchesPeer(rule, peer, connection) })
	// The other answer, if the node lacks a fact that would give one.
	lacks, other := "", decision
	if peer.IsUnspecified() {
		lacks, other = "depending on its address", c.evaluate(owners[0], direction, connection, func(rule *Rule) bool {
			return c.matchesPeer(rule, peer, connection) || rule.Blocks.OverlapsPrefix(netip.PrefixFrom(peer, 0))
		})
	} else if direction == Egress && !c.IsLocal(own) {
		lacks, other = "if the pod looked up the address, which only its node knows", c.evaluate(owners[0], direction, connection, func(rule *Rule) bool {
			return c.matchesPeer(rule, peer, connection) || len(rule.Domains) > 0
		})
	}
	if other.Allowed != decision.Allowed {
		decision.Reason += fmt.Sprintf("; or, %s: %s", lacks, other.Reason)
	}
	return decision
}

// evaluate takes a connection through the tiers of one pod's policies.
func (c *Cluster) evaluate(pod *Pod, direction Direction, connection Connection, matchesPeer func(*Rule) bool) Decision {
	policies := selecting(c.orderedPolicies(pod.Namespace), pod)[direction]
	if len(policies) == 0 {
		return Decision{Allowed: true, Reason: fmt.Sprintf("no policy isolates %s", pod)}
	}
	var passes string
	for _, tier := range Tiers {
		inTier := InTier(policies, tier)
		policy, n := c.firstMatch(inTier, direction, connection, matchesPeer)
		switch passing := UncertainPass(inTier, direction, c.podNetworks); {
		case tier == AdminTier && passing != nil && c.isUnknownPod(connection.Destination) && (policy == nil || Compare(passing, policy) <= 0):
			reason := fmt.Sprintf("no pod is known to have %s, so it is not known whether %s passes it", connection.Destination, passing.Title())
			return Decision{Reason: reason, Tier: tier.String(), Policies: []string{passing.String()}}
		case policy != nil:
			action, rule := policy.Rules[direction][n].Action, policy.RuleName(direction, n)
			reason := fmt.Sprintf("%s%s, rule %s", passes, policy.Title(), rule)
			if action != Pass {
				return Decision{Allowed: action == Accept, Reason: reason, Tier: tier.String(), Policies: []string{policy.String()}, Rule: rule}
			}
			passes = reason + " passes; then "
		case tier == NetworkPolicyTier && len(inTier) > 0:
			decision, described := Decision{Tier: tier.String()}, make([]string, len(inTier))
			for i, policy := range inTier {
				decision.Policies, described[i] = append(decision.Policies, policy.String()), policy.String()
				if policy.Fault != "" {
					described[i] += " (which " + policy.Fault + ")"
				}
			}
			decision.Reason = passes + "no rule matches in " + strings.Join(described, ", ")
			return decision
		}
	}
	return Decision{Allowed: true, Reason: passes + "no rule denies it"}
}

// firstMatch returns the first rule that matches, by its policy and its place there.
func (c *Cluster) firstMatch(policies []*Policy, direction Direction, connection Connection, matchesPeer func(*Rule) bool) (*Policy, int) {
	for _, policy := range policies {
		for n := range policy.Rules[direction] {
			if rule := &policy.Rules[direction][n]; c.matchesPort(rule, connection) && matchesPeer(rule) {
				return policy, n
			}
		}
	}
	return nil, 0
}

func (c *Cluster) matchesPeer(rule *Rule, peer netip.Addr, connection Connection) bool {
	inBlocks := rule.Blocks.Contains(peer)
	if peer.IsUnspecified() {
		inBlocks = rule.Blocks.ContainsPrefix(netip.PrefixFrom(peer, 0))
	}
	return rule.AnyPeer || inBlocks || rule.UnknownPods && c.isUnknownPod(peer) ||
		slices.ContainsFunc(rule.Domains, func(domain Domain) bool { return c.matchesDomain(domain, connection) }) ||
		slices.ContainsFunc(rule.Peers, func(group *Group) bool {
			_, member := c.contains(group, peer)
			return member
		})
}

func (c *Cluster) isUnknownPod(addr netip.Addr) bool {
	_, known := c.contains(KnownPods, addr)
	// Every node's subnet is taken to be as long as this one's.
	theirs := netip.PrefixFrom(addr, c.subnets[subnet.FamilyOf(addr)].Bits()).Masked()
	return !known && c.podNetworks.Contains(addr) && subnet.Gateway(theirs).Addr().Less(addr)
}

func (c *Cluster) matchesPort(rule *Rule, connection Connection) bool {
	return rule.AnyPort || rule.UnknownPods && len(rule.NamedPorts) > 0 && c.isUnknownPod(connection.Destination) ||
		slices.ContainsFunc(rule.Ports, func(r PortRange) bool {
			return r.Protocol == connection.Protocol && r.First <= connection.Port && connection.Port <= r.Last
		}) ||
		slices.ContainsFunc(rule.NamedPorts, func(group *Group) bool {
			port, member := c.contains(group, connection.Destination)
			return member && group.Port.Protocol == connection.Protocol && port == connection.Port
		})
}
