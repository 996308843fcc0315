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
}

// Unrestricted answers a query where nothing is isolated, and no pod is known by name.
func Unrestricted(query Query, reason string) (Verdict, error) {
	_, _, err := parsePort(query.Port)
	if err := cmp.Or(err, checkEnd(query.Source), checkEnd(query.Destination)); err != nil {
		return Verdict{}, err
	}
	decision := Decision{true, reason}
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
		Connection: fmt.Sprintf("%s -> %s %s", c.describe(connection.Source), c.describe(connection.Destination), service),
		Egress:     c.decide(Egress, connection, fromNode),
		Ingress:    c.decide(Ingress, connection, fromNode),
	}
	verdict.Allowed = verdict.Egress.Allowed && verdict.Ingress.Allowed
	return verdict
}

func (c *Cluster) describe(addr netip.Addr) string {
	if owners := c.owners(addr); len(owners) == 1 {
		return fmt.Sprintf("%s (%s)", owners[0], addr)
	}
	return addr.String()
}

func (c *Cluster) decide(direction Direction, connection Connection, fromNode bool) Decision {
	own, peer := connection.Destination, connection.Source
	if direction == Egress {
		own, peer = peer, own
	}
	owners := c.owners(own)
	switch local := c.IsLocal(own); {
	case fromNode && (local || direction == Egress):
		return Decision{true, "the node's own traffic always passes"}
	case len(owners) == 0 && local && subnet.Gateway(c.subnets[subnet.FamilyOf(own)]).Addr().Less(own):
		return Decision{false, fmt.Sprintf("%s has no verdict yet, so it is isolated", own)}
	case len(owners) == 0:
		return Decision{true, fmt.Sprintf("%s is not a pod", own)}
	case len(owners) > 1:
		return Decision{false, fmt.Sprintf("%s and %s both list %s; ask on their node", owners[0], owners[1], own)}
	case own == peer:
		return Decision{true, "a pod can always reach itself"}
	case direction == Ingress && slices.Contains(owners[0].NodeAddresses, peer):
		return Decision{true, "traffic from a pod's own node always passes"}
	}
	policies := c.isolating(owners[0])[direction]
	if len(policies) == 0 {
		return Decision{true, fmt.Sprintf("no policy isolates %s", owners[0])}
	}
	names := make([]string, len(policies))
	for i, policy := range policies {
		names[i] = policy.String()
		for n, rule := range policy.Rules[direction] {
			if c.matchesPeer(rule, peer) && c.matchesPort(rule, connection) {
				return Decision{true, fmt.Sprintf("policy %s, rule spec.%s[%d]", policy, direction, n)}
			}
		}
	}
	return Decision{false, "no rule matches in " + strings.Join(names, ", ")}
}

func (c *Cluster) matchesPeer(rule Rule, peer netip.Addr) bool {
	return rule.AnyPeer || subnet.Networks(rule.Blocks).Contains(peer) ||
		slices.ContainsFunc(rule.Peers, func(group Group) bool {
			_, member := c.membership(&group, c.owners(peer))
			return member
		})
}

func (c *Cluster) matchesPort(rule Rule, connection Connection) bool {
	return rule.AnyPort ||
		slices.ContainsFunc(rule.Ports, func(r PortRange) bool {
			return r.Protocol == connection.Protocol && r.First <= connection.Port && connection.Port <= r.Last
		}) ||
		slices.ContainsFunc(rule.NamedPorts, func(group Group) bool {
			port, member := c.membership(&group, c.owners(connection.Destination))
			return member && group.Port.Protocol == connection.Protocol && port == connection.Port
		})
}
