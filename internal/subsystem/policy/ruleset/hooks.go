package ruleset

import (
	"fmt"
	"math"
	"net/netip"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

const selfSet = "self"

var priorities = [...]int32{policy.Ingress: priority.PolicyIngress, policy.Egress: priority.PolicyEgress}

var (
	loopback  = nft.Number(1)
	isReply   = nft.CtDirection.Is(nft.Reply)
	isRelated = nft.CtState.Has(nft.Related)
	// neverRouted matches an IPv6 packet whose hop limit is still the highest.
	neverRouted = nft.Network(7, 1).Is(nft.Bytes(math.MaxUint8))
)

// inet returns the table that filters connections, but for its policies' chains and its groups' sets.
//
// Every packet is filtered, not only the first, and replies too. So a connection
// stops both ways when its permission goes, however and whenever it began.
func inet(plan *policy.Plan, profiles profiles, version Version, audit bool) nft.Ruleset {
	b := newBuilder(plan, audit)
	b.profiles, b.version = profiles, version
	b.discovery()
	b.checkSources()
	for _, family := range b.families {
		b.Sets[inFamily(selfSet, family)] = nft.Set{Key: nft.Concat(nft.Source(family), nft.Dest(family))}
	}
	for _, direction := range policy.Directions {
		b.podMaps(direction)
		// Each direction has base chains of its own, so that what one accepts still
		// meets the other. Nearly all that a node forwards is its pods'.
		forward := b.attach(nft.Forward, direction, priorities[direction])
		if direction == policy.Egress && b.enforcing() {
			// What stays on the bridge still has the early hook's stamp.
			b.rule(forward, nft.Priority.Is(nft.Number(version.leaving())), nft.Accept)
		}
		b.filter(forward, direction)
		b.filter(filterChain(direction, original), direction)
		// An ICMP error must not count against the rule that its connection matches.
		b.rule(filterChain(direction, reply), isRelated, nft.Accept)
		b.lookUp(filterChain(direction, reply), direction, reply)
		b.denial(direction)
	}
	b.nodeHooks()
	if b.enforcing() {
		b.earlyHook()
	}
	for i := range plan.Endpoints {
		b.endpoint(&plan.Endpoints[i])
	}
	return b.Ruleset
}

func (b *builder) enforcing() bool { return b.deny == nft.Drop }

func (b *builder) attach(point nft.Point, direction policy.Direction, at int32) (name string) {
	name = fmt.Sprintf("%s-%s", point, direction)
	b.hook(name, point, at)
	return name
}

// nodeHooks filters what pods send to the node, and what IPVS sends on for them.
// Connections that the node opens always pass.
func (b *builder) nodeHooks() {
	for _, direction := range policy.Directions {
		output := b.attach(nft.Output, direction, priorities[direction])
		if direction == policy.Ingress && !b.plan.NodeOpen {
			b.forPods(output, policy.Egress, reply, isReply, nft.OutIndex.IsNot(loopback), nft.Goto(filterChain(policy.Egress, reply)))
		}
		b.forPods(output, direction, original, nft.SourceType.IsNot(nft.Local), nft.Goto(filterChain(direction, original)))
	}
	if !b.plan.NodeOpen {
		input := b.attach(nft.Input, policy.Egress, priority.PolicyEgress)
		b.rule(input, isReply, nft.Accept)
		b.forPods(input, policy.Egress, original, nft.InIndex.IsNot(loopback), nft.Goto(filterChain(policy.Egress, original)))
	}
}

// earlyHook filters what the guard has marked, before the guard sees it again on
// its way off the bridge. If only the later hooks did, a flush could come between
// the two. A local destination has to wait, since IPVS may yet translate it.
func (b *builder) earlyHook() {
	name := b.attach(nft.Prerouting, policy.Egress, priority.PolicyEarly)
	b.rule(name, nft.Mark.Lacks(UncheckedMark), nft.Accept)
	b.rule(name, nft.ClearMarkBits(UncheckedMark), nft.SetPriority(b.version.leaving()))
	filter := nft.Goto(filterChain(policy.Egress, original))
	for _, family := range b.families {
		// These need no route lookup to tell that they are not the node's.
		own := b.plan.Subnets[family]
		pods := netipx.IPRangeFrom(subnet.Gateway(own).Addr().Next(), netipx.PrefixLastIP(own))
		b.rule(name, nft.Dest(family).Is(rangeValue(pods)), filter)
	}
	b.rule(name, nft.DestType.IsNot(nft.Local), filter)
	b.rule(name, nft.SetPriority(b.version.arriving()))
}

// filter decides on the packets that enter pods, or on those that leave them. A
// reply that enters a pod is a matter of that pod's egress, and the other way round.
func (b *builder) filter(chain string, direction policy.Direction) {
	opposite := policy.Ingress
	if direction == policy.Ingress {
		opposite = policy.Egress
		if b.enforcing() {
			// One run of a chain sees one version of the rules, so the stamp and the verdict can't come apart.
			for _, bridge := range b.bridges() {
				b.rule(chain, nft.OutName.Is(nft.Name(bridge)), nft.SetPriority(b.version.arriving()))
			}
		}
	}
	b.rule(chain, isReply, nft.Goto(filterChain(opposite, reply)))
	b.lookUp(chain, direction, original)
}

// lookUp sends a packet to its pod's profile. A local address without one is isolated.
func (b *builder) lookUp(chain string, direction policy.Direction, v view) {
	for _, family := range b.families {
		b.rule(chain, v.own(direction, family).Map(podMap(direction, family, v)))
	}
	for i := range b.plan.Endpoints {
		endpoint := &b.plan.Endpoints[i]
		for _, prefix := range endpoint.Routed {
			if verdict, found := b.verdict(endpoint, direction, v); found {
				b.rule(chain, ownIn(direction, v, prefix), verdict)
			}
		}
	}
	b.forPods(chain, direction, v, nft.Goto(denyChain(direction)))
}

func ownIn(direction policy.Direction, v view, prefix netip.Prefix) nft.Expr {
	return v.own(direction, subnet.FamilyOf(prefix.Addr())).Is(nft.Prefix(prefix))
}

// forPods appends a rule for the packets whose filtered end is in the node's subnets, or behind a pod.
func (b *builder) forPods(chain string, direction policy.Direction, v view, then ...nft.Expr) {
	var prefixes []netip.Prefix
	for _, family := range b.families {
		prefixes = append(prefixes, b.plan.Subnets[family])
	}
	for _, prefix := range append(prefixes, b.routed()...) {
		b.rule(chain, append(nft.Rule{ownIn(direction, v, prefix)}, then...)...)
	}
}

// denial counts and drops. The exceptions wait here, off the allowed packets' way.
func (b *builder) denial(direction policy.Direction) {
	name := denyChain(direction)
	replies := name + "-reply"
	b.rule(name, isRelated, nft.Accept)
	b.rule(name, isReply, nft.Goto(replies))
	b.rule(name, nft.IsFamily(subnet.IPv6), neverRouted, nft.Jump(discoveryChain))
	if direction == policy.Ingress {
		// Only the bridge table can tell which pod a copy is for.
		b.rule(name, nft.DestType.Is(nft.Number(unix.RTN_BROADCAST)), nft.Accept)
	}
	for v, chain := range map[view]string{original: name, reply: replies} {
		for _, family := range b.families {
			b.rule(chain, nft.Concat(v.client(family), v.server(family)).In(inFamily(selfSet, family)), nft.Accept)
			b.Sets[dropSet(direction, family)] = nft.Set{Key: nft.Dest(family), Counters: true}
			b.rule(chain, v.own(direction, family).In(dropSet(direction, family)))
		}
		// An audit lets the client's packets through, so they are there to be logged.
		if b.plan.Logged && (v == original || b.enforcing()) {
			b.rule(chain, nft.Jump(b.logChain(direction, v)))
		}
		b.rule(chain, nft.Count(dropCounter(direction)), b.deny)
	}
}
