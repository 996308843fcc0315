// Package verdict simulates what other programs' filter rules do to the first
// packet of a connection. It sends nothing and changes nothing.
//
// It knows addresses, ports, interfaces and states. Where a rule goes by
// anything else it follows both outcomes, and says so if they differ.
package verdict

import (
	"cmp"
	"fmt"
	"net/netip"

	"twill/internal/linux/nft"
	"twill/subnet"
)

// A Packet starts a connection, and has no mark when it reaches the filters. A port
// of 0 is one that is not known.
type Packet struct {
	// Point is Input, Forward or Output.
	Point        nft.Point
	Protocol     uint8
	Source, Dest netip.AddrPort
	// In and Out name interfaces, where the point has them.
	In, Out string
	// Translated says that kube-proxy has changed the destination, and may have set a mark.
	Translated bool
	// Reply makes it the answer to such a packet.
	Reply bool

	// marked says that a rule on the way may have set a mark.
	marked bool
}

func (p Packet) hasUnknownMark() bool { return p.Translated || p.marked }

func (p Packet) family() subnet.Family { return subnet.FamilyOf(p.Source.Addr()) }

// A Refusal is the rule, or the policy, that drops or rejects a packet.
type Refusal struct {
	// Table is "inet firewalld", say, or an iptables program.
	Table string `json:"table"`
	Chain string `json:"chain"`
	// Rule is empty for the chain's policy.
	Rule string `json:"rule,omitempty"`
	// DependsOn, if set, is a rule that cannot be simulated. The packet may then pass too.
	DependsOn string `json:"dependsOn,omitempty"`
}

func (r Refusal) String() string {
	if r.Rule == "" {
		return fmt.Sprintf("the policy of chain %s in %s", r.Chain, r.Table)
	}
	return fmt.Sprintf("%s of chain %s in %s", r.Rule, r.Chain, r.Table)
}

// A match is whether a condition holds. The least of several is whether all do.
type match int

const (
	no match = iota
	maybe
	yes
)

func matchIf(holds bool) match {
	if holds {
		return yes
	}
	return no
}

func (m match) negatedIf(negated bool) match {
	if negated {
		return yes - m
	}
	return m
}

// An outcome holds every way in which a chain or a rule may end for a packet.
type outcome struct {
	accepts, returns bool
	// continues says that the next rule may get the packet.
	continues bool
	refusal   *Refusal
	// unknown is the last rule before the refusal that may or may not match.
	unknown string
}

// add takes in a rule's outcome, and reports whether the next rule may get the packet.
func (o *outcome) add(m match, rule string, result outcome) bool {
	ends := result.accepts || result.returns || result.refusal != nil
	if o.refusal == nil && ends {
		if o.unknown = cmp.Or(result.unknown, o.unknown); m == maybe {
			o.unknown = rule
		}
	}
	o.accepts, o.returns, o.refusal = o.accepts || result.accepts, o.returns || result.returns, cmp.Or(o.refusal, result.refusal)
	return m == maybe || result.continues
}

// jumpedTo turns a chain's outcome into that of a jump to it.
func (o outcome) jumpedTo() outcome {
	o.continues, o.returns = o.returns, false
	return o
}

// conclude applies a base chain's policy, which is nil for accept.
func (o outcome) conclude(policy *Refusal) *Refusal {
	if o.returns {
		o.accepts, o.refusal = o.accepts || policy == nil, cmp.Or(o.refusal, policy)
	}
	if o.refusal != nil && o.accepts {
		o.refusal.DependsOn = cmp.Or(o.unknown, o.refusal.String())
	}
	return o.refusal
}
