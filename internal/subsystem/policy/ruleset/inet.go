package ruleset

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

const (
	// beforeConntrack keeps forged packets from making or changing an entry.
	beforeConntrack = -350
	// afterServices is later than every translation of a destination. IPVS makes
	// the last, in the input hook at 99, and sends on through the output hook.
	afterServices = 110

	loopbackIndex = 1

	selfSet = "self"
)

// neverRouted matches an IPv6 packet whose hop limit is still the highest.
var neverRouted = nft.Network(7, 1).Is(nft.Bytes(math.MaxUint8))

// toReservedMAC matches the group addresses of IEEE 802.1D. A bridge hands frames
// for them straight to the node, as if their port were not on it.
var toReservedMAC = nft.DestMAC.Is(nft.Range(nft.Bytes(0x01, 0x80, 0xc2, 0, 0, 0), nft.Bytes(0x01, 0x80, 0xc2, 0, 0, 0x0f)))

// Inet returns the table that judges connections, but for its policies' chains and its groups' sets.
//
// Every packet in a connection's original direction is judged, not only the
// first. So a connection ends when its permission does, and a packet that
// conntrack doesn't follow gets no further than one that it does.
func Inet(plan *policy.Plan, audit bool) nft.Ruleset {
	d := newDraft(plan, audit)
	d.discovery()
	d.confineSubnets()
	for _, family := range d.families {
		d.Sets[inFamily(selfSet, family)] = nft.Set{Key: nft.Concat(nft.Source(family), nft.Dest(family))}
	}
	for _, direction := range policy.Directions {
		d.hooks(direction)
		d.refusal(direction)
	}
	for i := range plan.Endpoints {
		d.endpoint(&plan.Endpoints[i])
	}
	return d.Ruleset
}

// own returns the address of the pod that is judged, and peer that of the other end.
func own(direction policy.Direction, family subnet.Family) nft.Field {
	if direction == policy.Ingress {
		return nft.Dest(family)
	}
	return nft.Source(family)
}

func peer(direction policy.Direction, family subnet.Family) nft.Field {
	if direction == policy.Ingress {
		return nft.Source(family)
	}
	return nft.Dest(family)
}

// confineSubnets lets the node's subnets be a source on the pods' bridge only,
// and nothing else be one there. This also holds a pod that has no endpoint yet.
func (d *draft) confineSubnets() {
	const sources, fromPods = "sources", "from-pods"
	d.hook(sources, nft.Prerouting, beforeConntrack)
	bridges := map[string]bool{kernel.PodBridge: true}
	for _, endpoint := range d.plan.Endpoints {
		bridges[endpoint.Bridge] = true
	}
	for _, bridge := range slices.Sorted(maps.Keys(bridges)) {
		d.rule(sources, nft.InName.Is(nft.Name(bridge)), nft.Goto(fromPods))
	}
	d.rule(sources, fromVeth, toReservedMAC, nft.Count(forgeries), d.refuse)
	for _, family := range d.families {
		local := nft.Source(family).Is(nft.Prefix(d.plan.Subnets[family]))
		d.rule(sources, local, nft.InIndex.IsNot(nft.Number(loopbackIndex)), nft.Count(forgeries), d.refuse)
		d.rule(fromPods, local, nft.Accept)
	}
	d.rule(fromPods, nft.Jump(discoveryChain))
	d.rule(fromPods, nft.Counter, d.refuse)
}

// hooks gives each direction base chains of its own, so that what one accepts
// still meets the other.
func (d *draft) hooks(direction policy.Direction) {
	attach := func(point nft.Point) (name string) {
		name = fmt.Sprintf("%s-%s", point, direction)
		d.hook(name, point, afterServices)
		return name
	}
	// Nearly all that a node forwards is its pods', so nothing is sorted out first.
	d.judge(attach(nft.Forward), direction)

	judge := nft.Goto(judgeChain(direction))
	d.judge(judgeChain(direction), direction)
	d.forPods(attach(nft.Output), direction, nft.SourceType.IsNot(nft.Local), judge)
	if direction == policy.Egress {
		d.forPods(attach(nft.Input), direction, nft.InIndex.IsNot(nft.Number(loopbackIndex)), judge)
	}
}

// forPods appends a rule for the packets whose judged end is in the node's subnets.
func (d *draft) forPods(chain string, direction policy.Direction, then ...nft.Expr) {
	for _, family := range d.families {
		d.rule(chain, append(nft.Rule{own(direction, family).Is(nft.Prefix(d.plan.Subnets[family]))}, then...)...)
	}
}

// judge sends a packet to its pod's profile. A local address without one is isolated.
func (d *draft) judge(chain string, direction policy.Direction) {
	d.rule(chain, nft.CtDirection.Is(nft.Reply), nft.Accept)
	for _, family := range d.families {
		d.Sets[podMap(direction, family)] = nft.Set{Key: own(direction, family), Verdicts: true, Size: mostAddresses}
		d.rule(chain, d.lean(own(direction, family)).Map(podMap(direction, family)))
	}
	d.forPods(chain, direction, nft.Goto(refuseChain(direction)))
}

// refusal counts and drops. The exceptions wait here, off the allowed packets' way.
func (d *draft) refusal(direction policy.Direction) {
	name := refuseChain(direction)
	d.rule(name, nft.CtState.Has(nft.Related), nft.Accept)
	d.rule(name, nft.IsFamily(subnet.IPv6), neverRouted, nft.Jump(discoveryChain))
	if direction == policy.Ingress {
		// Only the bridge table can tell which pod a copy is for.
		d.rule(name, nft.DestType.Is(nft.Number(unix.RTN_BROADCAST)), nft.Accept)
	}
	for _, family := range d.families {
		d.rule(name, nft.Concat(nft.Source(family), nft.Dest(family)).In(inFamily(selfSet, family)), nft.Accept)
		d.Sets[dropSet(direction, family)] = nft.Set{Key: own(direction, family), Counters: true}
		d.rule(name, own(direction, family).In(dropSet(direction, family)))
	}
	d.rule(name, nft.Count(dropCounter(direction)), d.refuse)
}

func (d *draft) endpoint(endpoint *policy.Endpoint) {
	// An address is out of every set between two pods, so its counts start afresh.
	if endpoint.Draining {
		return
	}
	for _, direction := range policy.Directions {
		verdict := nft.Accept
		if policies := endpoint.Policies[direction]; len(policies) > 0 {
			// Not Goto: to a packet that is under way during the change, a new
			// chain looks empty, and must not count as an accept.
			verdict = nft.Jump(d.profile(policies, direction))
		}
		for _, addr := range endpoint.Addresses {
			family := subnet.FamilyOf(addr)
			d.add(dropSet(direction, family), addressKey(addr))
			if endpoint.Judged != nil {
				d.add(podMap(direction, family), addressKey(addr).To(verdict))
				d.add(inFamily(selfSet, family), nft.Key(nft.Addr(addr), nft.Addr(addr)))
			}
		}
	}
}

// profile returns the chain that tries each of the policies in turn, and returns if none accepts.
func (d *draft) profile(policies []*policy.Policy, direction policy.Direction) string {
	// Most pods have one policy that allows anything, and perhaps a default that denies all.
	allowing := slices.DeleteFunc(slices.Clone(policies), func(p *policy.Policy) bool { return len(p.Rules[direction]) == 0 })
	if len(allowing) == 1 {
		return policyChain(allowing[0], direction)
	}
	name := profileChain(allowing, direction)
	if _, written := d.Chains[name]; !written {
		d.Chains[name] = nft.Chain{}
		for _, p := range allowing {
			d.rule(name, nft.Jump(policyChain(p, direction)))
		}
	}
	return name
}
