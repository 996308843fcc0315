package ruleset

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// mostAddresses is four for each of the 1,024 ports that a bridge can have. The
// kernel looks up faster in a set whose size it knows.
const mostAddresses = 4096

// A builder collects a ruleset.
type builder struct {
	nft.Ruleset
	plan     *policy.Plan
	profiles profiles
	version  Version
	families []subnet.Family
	// deny is the verdict for a packet that is not allowed: in audit mode, accept.
	deny nft.Verdict
}

func newBuilder(plan *policy.Plan, audit bool) *builder {
	b := &builder{
		Ruleset: nft.Ruleset{Chains: map[string]nft.Chain{}, Sets: map[string]nft.Set{}},
		plan:    plan, families: familiesOf(plan), deny: nft.Drop,
	}
	if audit {
		b.deny = nft.Accept
	}
	return b
}

func familiesOf(plan *policy.Plan) []subnet.Family {
	var families []subnet.Family
	for _, family := range subnet.Families {
		if plan.Subnets[family].IsValid() {
			families = append(families, family)
		}
	}
	return families
}

// rule appends a rule to a chain, which it makes if need be.
func (b *builder) rule(name string, exprs ...nft.Expr) {
	chain := b.Chains[name]
	chain.Rules = append(chain.Rules, exprs)
	b.Chains[name] = chain
}

func (b *builder) hook(name string, point nft.Point, priority int32) {
	b.Chains[name] = nft.Chain{Hook: nft.Filter(point, priority)}
}

func (b *builder) add(name string, element nft.Element) {
	set := b.Sets[name]
	set.Elements = append(set.Elements, element)
	b.Sets[name] = set
}

func addressKey(addr netip.Addr) nft.Element { return nft.Key(nft.Addr(addr)) }

// The ICMPv6 types that a host needs to take part in a link. Router
// advertisements and redirects are not among them: pods are not routers.
const (
	listenerReport        = 131
	routerSolicitation    = 133
	neighborSolicitation  = 135
	neighborAdvertisement = 136
	listenerReportV2      = 143
)

const discoveryChain = "discovery"

var (
	isICMPv6 = nft.Protocol.Is(nft.Proto(unix.IPPROTO_ICMPV6))
	icmpType = nft.Transport(0, 1)
)

// discovery writes a chain that accepts neighbour discovery, and returns on anything else.
func (b *builder) discovery() {
	for _, types := range []nft.Value{
		nft.Range(nft.Bytes(neighborSolicitation), nft.Bytes(neighborAdvertisement)),
		nft.Range(nft.Bytes(listenerReport), nft.Bytes(routerSolicitation)),
		nft.Bytes(listenerReportV2),
	} {
		b.rule(discoveryChain, nft.IsFamily(subnet.IPv6), isICMPv6, icmpType.Is(types), nft.Accept)
	}
}
