package ruleset

import (
	"iter"
	"math"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// maxInlineRanges is how many ranges of addresses a rule compares one by one. More
// go in a set. Sets must stay few, as the kernel finds one by searching a list.
const maxInlineRanges = 16

// A ruleWriter turns one direction of one policy into nftables' rules.
type ruleWriter struct {
	*store
	plan       *policy.Plan
	membership *policy.Membership
	policy     *policy.Policy
	direction  policy.Direction
	view       view
	resolved   func(set string) iter.Seq[nft.Element]
}

// A match is one way for a packet to have a rule's peers, or its ports.
type match struct {
	exprs []nft.Expr
	// only is the family that it is for, or nil for both.
	only *subnet.Family
	set  *object
}

// write returns rules that end with a verdict for what the policy decides, return
// for what it passes, and let all else fall through.
func (w ruleWriter) write(rules []policy.Rule) (written body) {
	for n := range rules {
		rule := &rules[n]
		ports, peers, verdict := w.ports(rule), w.peers(rule), w.verdict(rule, n)
		if rule.UnknownPods && len(rule.NamedPorts) > 0 && w.direction == policy.Egress {
			// A pod that is not known may give the name to any port.
			written.extend(product([]match{{}}, w.unknownPods(), verdict))
		}
		// Many peers get a chain of their own, so that ports and peers don't multiply. A
		// Pass can't return from there, but the API keeps the rules that have one small.
		if len(ports)*len(peers) > len(ports)+len(peers) && rule.Action != policy.Pass {
			chain := w.longChain(policyChain(w.policy, w.direction, w.view), product([]match{{}}, peers, verdict))
			peers, verdict = []match{{}}, []nft.Expr{nft.Jump(chain.name)}
			written.uses = append(written.uses, chain)
		}
		written.extend(product(ports, peers, verdict))
	}
	return written
}

// denyUnknown returns the rules for a policy that is a policy.UncertainPass.
func (w ruleWriter) denyUnknown() body {
	if !w.policy.PassesPods(w.direction) {
		return body{}
	}
	return product([]match{{}}, w.unknownPods(), []nft.Expr{nft.Goto(denyChain(w.direction))})
}

// product returns a rule for each pair. Ports come first, as they are cheaper to rule out.
func product(ports, peers []match, verdict []nft.Expr) (written body) {
	for _, peer := range peers {
		for _, port := range ports {
			if port.only == nil || peer.only == nil || *port.only == *peer.only {
				written.rules = append(written.rules, slices.Concat(port.exprs, peer.exprs, verdict))
			}
		}
		if peer.set != nil {
			written.uses = append(written.uses, peer.set)
		}
	}
	return written
}

func (w ruleWriter) verdict(rule *policy.Rule, n int) []nft.Expr {
	switch rule.Action {
	case policy.Accept:
		return []nft.Expr{nft.Accept}
	case policy.Pass:
		return []nft.Expr{nft.Return}
	default:
		return []nft.Expr{nft.Count(ruleCounter(w.policy, w.direction, n)), nft.Goto(denyChain(w.direction))}
	}
}

func (w ruleWriter) ports(rule *policy.Rule) (matches []match) {
	if rule.AnyPort {
		return []match{{}}
	}
	isProtocol := func(protocol policy.Protocol) nft.Expr { return nft.Protocol.Is(nft.Proto(uint8(protocol))) }
	for _, ports := range rule.Ports {
		exprs := []nft.Expr{isProtocol(ports.Protocol)}
		if ports.First != 0 || ports.Last != math.MaxUint16 {
			exprs = append(exprs, w.view.port().Is(nft.Range(nft.Port(ports.First), nft.Port(ports.Last))))
		}
		if w.view == original {
			// The port rules out more packets than the protocol, and is cheaper to read.
			slices.Reverse(exprs)
		}
		matches = append(matches, match{exprs: exprs})
	}
	for _, group := range rule.NamedPorts {
		for _, family := range familiesOf(w.plan) {
			key := nft.Concat(w.tag(group), w.view.server(family), w.view.port())
			matches = append(matches, match{exprs: []nft.Expr{isProtocol(group.Port.Protocol), key.In(namedPortSet(family))}, only: &family})
		}
	}
	return matches
}

func (w ruleWriter) tag(group *policy.Group) nft.Field { return nft.Constant(w.membership.Tag(group)) }

func (w ruleWriter) peers(rule *policy.Rule) (matches []match) {
	if rule.AnyPeer {
		return []match{{}}
	}
	for _, family := range familiesOf(w.plan) {
		peer := w.view.peer(w.direction, family)
		add := func(set *object, exprs ...nft.Expr) { matches = append(matches, match{exprs, &family, set}) }
		for _, group := range rule.Peers {
			add(nil, nft.Concat(w.tag(group), peer).In(memberSet(family)))
		}
		ranges := slices.DeleteFunc(rule.Blocks.Ranges(), func(r netipx.IPRange) bool { return subnet.FamilyOf(r.From()) != family })
		if len(ranges) > maxInlineRanges {
			set := w.ranges(family, ranges)
			add(set, peer.In(set.name))
		} else {
			for _, r := range ranges {
				add(nil, peer.Is(rangeValue(r)))
			}
		}
		for _, domain := range rule.Domains {
			matches = append(matches, w.domain(domain, family)...)
		}
	}
	if rule.UnknownPods {
		matches = append(matches, w.unknownPods()...)
	}
	return matches
}

func (w ruleWriter) unknownPods() (matches []match) {
	for _, family := range familiesOf(w.plan) {
		peer := w.view.peer(w.direction, family)
		for _, network := range w.plan.PodNetworks.Of(family) {
			matches = append(matches, match{only: &family, exprs: []nft.Expr{
				peer.Is(nft.Prefix(network)), peer.AnyOf(podBits(w.plan.Subnets[family])...),
				nft.Concat(w.tag(policy.KnownPods), peer).NotIn(memberSet(family)),
			}})
		}
	}
	return matches
}

// podBits returns the bits that are zero in the first two addresses of a node's
// subnet, which are the node's own, and in no other.
func podBits(own netip.Prefix) []byte {
	bits, first := netipx.PrefixLastIP(own).AsSlice(), own.Masked().Addr().AsSlice()
	for i := range bits {
		bits[i] ^= first[i]
	}
	bits[len(bits)-1] &^= 1
	return bits
}
