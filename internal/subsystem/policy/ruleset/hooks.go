package ruleset

import (
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

const (
	loopbackIndex = 1

	selfSet = "self"
)

// neverRouted matches an IPv6 packet whose hop limit is still the highest.
var neverRouted = nft.Network(7, 1).Is(nft.Bytes(math.MaxUint8))

// inet returns the table that filters connections, but for its policies' chains and its groups' sets.
//
// Every packet in a connection's original direction is filtered, not only the
// first. So a connection ends when its permission does, and a packet that
// conntrack doesn't follow gets no further than one that it does.
func inet(plan *policy.Plan, profiles profiles, audit bool) nft.Ruleset {
	b := newBuilder(plan, audit)
	b.profiles = profiles
	b.discovery()
	b.checkSources()
	for _, family := range b.families {
		b.Sets[inFamily(selfSet, family)] = nft.Set{Key: nft.Concat(nft.Source(family), nft.Dest(family))}
	}
	for _, direction := range policy.Directions {
		b.podMaps(direction)
		b.hooks(direction)
		b.denial(direction)
	}
	for i := range plan.Endpoints {
		b.endpoint(&plan.Endpoints[i])
	}
	return b.Ruleset
}

// hooks gives each direction base chains of its own, so that what one accepts
// still meets the other.
func (b *builder) hooks(direction policy.Direction) {
	attach := func(point nft.Point) (name string) {
		name = fmt.Sprintf("%s-%s", point, direction)
		b.hook(name, point, priority.Policy)
		return name
	}
	// Nearly all that a node forwards is its pods', so nothing is sorted out first.
	b.filter(attach(nft.Forward), direction)

	filter := nft.Goto(filterChain(direction))
	b.filter(filterChain(direction), direction)
	b.forPods(attach(nft.Output), direction, nft.SourceType.IsNot(nft.Local), filter)
	if direction == policy.Egress {
		b.forPods(attach(nft.Input), direction, nft.InIndex.IsNot(nft.Number(loopbackIndex)), filter)
	}
}

// forPods appends a rule for the packets whose filtered end is in the node's subnets.
func (b *builder) forPods(chain string, direction policy.Direction, then ...nft.Expr) {
	for _, family := range b.families {
		b.rule(chain, append(nft.Rule{original.own(direction, family).Is(nft.Prefix(b.plan.Subnets[family]))}, then...)...)
	}
}

// filter sends a packet to its pod's profile. A local address without one is isolated.
func (b *builder) filter(chain string, direction policy.Direction) {
	b.rule(chain, nft.CtDirection.Is(nft.Reply), nft.Accept)
	for _, family := range b.families {
		b.rule(chain, original.own(direction, family).Map(podMap(direction, family, original)))
	}
	b.forPods(chain, direction, nft.Goto(denyChain(direction)))
}

// denial counts and drops. The exceptions wait here, off the allowed packets' way.
func (b *builder) denial(direction policy.Direction) {
	name := denyChain(direction)
	b.rule(name, nft.CtState.Has(nft.Related), nft.Accept)
	b.rule(name, nft.IsFamily(subnet.IPv6), neverRouted, nft.Jump(discoveryChain))
	if direction == policy.Ingress {
		// Only the bridge table can tell which pod a copy is for.
		b.rule(name, nft.DestType.Is(nft.Number(unix.RTN_BROADCAST)), nft.Accept)
	}
	for _, family := range b.families {
		b.rule(name, nft.Concat(nft.Source(family), nft.Dest(family)).In(inFamily(selfSet, family)), nft.Accept)
		b.Sets[dropSet(direction, family)] = nft.Set{Key: original.own(direction, family), Counters: true}
		b.rule(name, original.own(direction, family).In(dropSet(direction, family)))
	}
	b.rule(name, nft.Count(dropCounter(direction)), b.deny)
}
