package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"twill/subnet"
)

// A Verdict answers a Question.
type Verdict struct {
	Allowed bool `json:"allowed"`
	// Connection restates the question with addresses and pods' names.
	Connection string `json:"connection"`
	// Egress is the source's say, and Ingress the destination's. Both must allow.
	Egress  Ruling `json:"egress"`
	Ingress Ruling `json:"ingress"`
}

// A Ruling is the say of one end of a connection.
type Ruling struct {
	Allowed bool `json:"allowed"`
	// Reason names the policies, and the rule that allows.
	Reason string `json:"reason"`
}

// Unrestricted answers a question where nothing is isolated, and no pod is known by name.
func Unrestricted(question Question, reason string) (Verdict, error) {
	_, _, err := parsePort(question.Port)
	if err := cmp.Or(err, checkEnd(question.Source), checkEnd(question.Destination)); err != nil {
		return Verdict{}, err
	}
	ruling := Ruling{true, reason}
	connection := fmt.Sprintf("%s -> %s %s", question.Source, question.Destination, question.Port)
	return Verdict{Allowed: true, Connection: connection, Egress: ruling, Ingress: ruling}, nil
}

// Explain says whether a connection is allowed, and why. fromNode says that its
// source is an address of this node.
func (c *Cluster) Explain(connection Connection, fromNode bool) Verdict {
	service := connection.Protocol.String()
	if connection.Protocol != ICMP {
		service = fmt.Sprintf("%d/%s", connection.Port, service)
	}
	verdict := Verdict{
		Connection: fmt.Sprintf("%s -> %s %s", c.describe(connection.Source), c.describe(connection.Destination), service),
		Egress:     c.rule(Egress, connection, fromNode),
		Ingress:    c.rule(Ingress, connection, fromNode),
	}
	verdict.Allowed = verdict.Egress.Allowed && verdict.Ingress.Allowed
	return verdict
}

func (c *Cluster) describe(addr netip.Addr) string {
	if holders := c.holders(addr); len(holders) == 1 {
		return fmt.Sprintf("%s (%s)", holders[0], addr)
	}
	return addr.String()
}

func (c *Cluster) rule(direction Direction, connection Connection, fromNode bool) Ruling {
	own, peer := connection.Destination, connection.Source
	if direction == Egress {
		own, peer = peer, own
	}
	holders := c.holders(own)
	switch local := c.IsLocal(own); {
	case fromNode && (local || direction == Egress):
		return Ruling{true, "the node's own traffic always passes"}
	case len(holders) == 0 && local && subnet.Gateway(c.subnets[subnet.FamilyOf(own)]).Addr().Less(own):
		return Ruling{false, fmt.Sprintf("%s is not judged, so it is isolated", own)}
	case len(holders) == 0:
		return Ruling{true, fmt.Sprintf("%s is not a pod", own)}
	case len(holders) > 1:
		return Ruling{false, fmt.Sprintf("%s and %s both list %s; ask on their node", holders[0], holders[1], own)}
	case own == peer:
		return Ruling{true, "a pod can always reach itself"}
	case direction == Ingress && slices.Contains(holders[0].NodeAddresses, peer):
		return Ruling{true, "traffic from a pod's own node always passes"}
	}
	policies := c.isolating(holders[0])[direction]
	if len(policies) == 0 {
		return Ruling{true, fmt.Sprintf("no policy isolates %s", holders[0])}
	}
	names := make([]string, len(policies))
	for i, policy := range policies {
		names[i] = policy.String()
		for n, rule := range policy.Rules[direction] {
			if c.matchesPeer(rule, peer) && c.matchesPort(rule, connection) {
				return Ruling{true, fmt.Sprintf("policy %s, rule spec.%s[%d]", policy, direction, n)}
			}
		}
	}
	return Ruling{false, "no rule matches in " + strings.Join(names, ", ")}
}

func (c *Cluster) matchesPeer(rule Rule, peer netip.Addr) bool {
	return rule.AnyPeer || subnet.Networks(rule.Blocks).Contains(peer) ||
		slices.ContainsFunc(rule.Peers, func(group Group) bool {
			_, member := c.membership(&group, c.holders(peer))
			return member
		})
}

func (c *Cluster) matchesPort(rule Rule, connection Connection) bool {
	return rule.AnyPort ||
		slices.ContainsFunc(rule.Ports, func(r PortRange) bool {
			return r.Protocol == connection.Protocol && r.First <= connection.Port && connection.Port <= r.Last
		}) ||
		slices.ContainsFunc(rule.NamedPorts, func(group Group) bool {
			port, member := c.membership(&group, c.holders(connection.Destination))
			return member && group.Port.Protocol == connection.Protocol && port == connection.Port
		})
}
