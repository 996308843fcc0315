package tunnelfilter

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/internal/model"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

// The sets. Each exists once for each family that needs it.
const (
	peersSet     = "peers"
	sourcesSet   = "tunnel-sources"
	strangersSet = "strangers"
)

// The counters.
const (
	strangersDropped = "strangers-dropped"
	strangersAudited = "strangers-audited"
	podsDropped      = "pods-dropped"
)

const (
	// The table remembers so many senders from outside the cluster, for so long.
	maxStrangers    = 256
	strangerTimeout = time.Hour
)

var (
	inputHook = nft.Filter(nft.Input, priority.TunnelInput)
	natHook   = nft.NAT(nft.Postrouting, priority.TunnelNAT)

	// vniField is in the VXLAN header, after UDP's.
	vniField = nft.Transport(12, 3)
)

// A plan is all that the rules depend on.
type plan struct {
	mode    model.Mode
	sources subnet.Networks
	node    model.Node
	tunnels []model.Tunnel
	peers   []netip.Addr
}

func elementsOf(addresses []netip.Addr, family subnet.Family) []nft.Element {
	elements := make([]nft.Element, 0, len(addresses))
	for _, addr := range addresses {
		if subnet.FamilyOf(addr) == family {
			elements = append(elements, nft.Key(nft.Addr(addr)))
		}
	}
	return elements
}

func (p plan) describe(b firewall.Builder) {
	guarded := map[string]bool{}
	for _, tunnel := range p.tunnels {
		// Several devices may share one kind of outer packet.
		if g := p.newGuard(b, tunnel); !guarded[g.name] {
			guarded[g.name] = true
			g.guardInput()
			g.keepOuterSource()
			g.guardForward()
		}
	}
}

// A guard plans the rules for one tunnel.
type guard struct {
	plan
	firewall.Builder
	tunnel       model.Tunnel
	name         string
	source, dest nft.Field
	// pods and nodes are the names of sets.
	pods, nodes string
}

func (p plan) newGuard(b firewall.Builder, tunnel model.Tunnel) guard {
	family := tunnel.Family
	g := guard{
		plan: p, Builder: b, tunnel: tunnel, name: firewall.Named(fmt.Sprintf("protocol-%d", tunnel.Protocol), family),
		source: nft.Source(family), dest: nft.Dest(family),
		pods: b.Pods(family, p.node.Networks), nodes: firewall.Named(peersSet, family),
	}
	if tunnel.Protocol == unix.IPPROTO_UDP {
		g.name = firewall.Named(fmt.Sprintf("udp-%d", tunnel.Port), family)
	}
	b.Sets[g.nodes] = nft.Set{Key: g.source, Elements: elementsOf(p.peers, family)}
	return g
}

// outer returns a rule for the tunnel's packets, of whatever VNI.
func (g guard) outer(rest ...nft.Expr) nft.Rule {
	rule := nft.Rule{nft.Protocol.Is(nft.Proto(g.tunnel.Protocol))}
	if g.tunnel.Protocol == unix.IPPROTO_UDP {
		rule = append(rule, nft.DestPort.Is(nft.Port(g.tunnel.Port)))
	}
	return append(append(rule, nft.IsFamily(g.tunnel.Family)), rest...)
}

// ours returns rules that leave out other programs' VNIs on the tunnel's port.
func (g guard) ours(rest ...nft.Expr) []nft.Rule {
	if !g.tunnel.VXLAN {
		return []nft.Rule{rest}
	}
	var rules []nft.Rule
	for _, t := range g.tunnels {
		rule := append(nft.Rule{vniField.Is(nft.Bytes(byte(t.VNI>>16), byte(t.VNI>>8), byte(t.VNI)))}, rest...)
		if t.VXLAN && t.Family == g.tunnel.Family && t.Port == g.tunnel.Port && !slices.ContainsFunc(rules, rule.Equal) {
			rules = append(rules, rule)
		}
	}
	return rules
}

// isPod returns a rule for packets with a pod's address in a field. Some
// clusters have their nodes' addresses inside the pod network.
func (g guard) isPod(field nft.Field, then ...nft.Expr) nft.Rule {
	rule := nft.Rule{field.In(g.pods), field.NotIn(g.nodes)}
	if own := g.node.Underlay[g.tunnel.Family].Address; g.node.Networks.Contains(own) {
		rule = append(rule, field.IsNot(nft.Addr(own)))
	}
	return append(rule, then...)
}

// fromPods returns rules for the packets of pods, here or on other nodes. A pod
// can forge its address, but not the interface that it comes in by.
func (g guard) fromPods(then ...nft.Expr) []nft.Rule {
	rules := []nft.Rule{g.isPod(g.source, then...)}
	devices := []string{kernel.PodBridge}
	for _, tunnel := range g.tunnels {
		if tunnel.Device != "" && !slices.Contains(devices, tunnel.Device) {
			devices = append(devices, tunnel.Device)
		}
	}
	for _, device := range devices {
		rules = append(rules, append(nft.Rule{nft.InName.Is(nft.Name(device))}, then...))
	}
	return rules
}

func (g guard) canBeRedirected() bool {
	return g.tunnel.Protocol == unix.IPPROTO_UDP && !g.tunnel.Authenticated
}

// redirected returns rules for packets that were sent to another port, such as
// a NodePort. They passed their own node unchecked, and may have its address.
// IPVS sets no status for its translation, so the port is all that tells.
func (g guard) redirected(then ...nft.Expr) []nft.Rule {
	// Without the protocol, nft lists the port in a way that it cannot load.
	return g.ours(append(nft.Rule{nft.Protocol.Is(nft.Proto(g.tunnel.Protocol)), nft.CtOriginalDestPort.IsNot(nft.Port(g.tunnel.Port))}, then...)...)
}

// guardInput filters what reaches this node's end of the tunnel.
func (g guard) guardInput() {
	dropPod := []nft.Expr{nft.Count(podsDropped), nft.Drop}
	rules := g.fromPods(dropPod...)
	// No peer sends to the node's address on the pod network.
	rules = append(rules, g.isPod(g.dest, dropPod...))
	if g.filtersStrangers() {
		rules = append(rules, g.ours(g.source.NotIn(g.nodes), g.jumpToStranger())...)
	}
	if g.canBeRedirected() {
		rules = append(rules, g.redirected(dropPod...)...)
	}
	// Peers' packets take this one rule. It names the interface, since a saved
	// ruleset with an index fails to load while that interface is missing.
	if underlay := g.node.Underlay[g.tunnel.Family]; underlay.Valid() {
		rule := g.outer(nft.InName.Is(nft.Name(underlay.Interface)), g.dest.Is(nft.Addr(underlay.Address)), g.source.In(g.nodes))
		if g.canBeRedirected() {
			rule = append(rule, nft.CtOriginalDestPort.Is(nft.Port(g.tunnel.Port)))
		}
		g.Append("input", inputHook, append(rule, nft.Accept))
	}
	g.Append("input", inputHook, g.outer(g.Jump("input-"+g.name, rules...)))
}

// guardForward keeps others from sending into a peer's end of the tunnel, where
// masquerading would make them look like this node.
func (g guard) guardForward() {
	// Pods may run an overlay of their own among themselves.
	podRules := []nft.Rule{
		g.isPod(g.dest, nft.Return),
		{g.dest.In(g.nodes), nft.Count(podsDropped), nft.Drop},
	}
	if underlay := g.node.Underlay[g.tunnel.Family]; underlay.Public.IsValid() && underlay.Public != underlay.Address {
		podRules = append(podRules, nft.Rule{g.dest.Is(nft.Addr(underlay.Public)), nft.Count(podsDropped), nft.Drop})
	}
	if g.tunnel.VXLAN {
		// A VXLAN device listens on all its node's addresses, known to us or not.
		podRules = append(podRules, g.ours(nft.Count(podsDropped), nft.Drop)...)
	}
	checkPod := g.Jump("pod-"+g.name, podRules...)

	rules := g.fromPods(checkPod)
	if g.filtersStrangers() {
		// A NodePort can lead to a peer's tunnel port.
		rules = append(rules, g.ours(g.dest.In(g.nodes), g.source.NotIn(g.nodes), g.jumpToStranger())...)
	}
	if g.canBeRedirected() {
		rules = append(rules, g.redirected(checkPod)...)
	}
	check := g.Jump("forward-"+g.name, rules...)
	g.Append("forward", firewall.Forward, g.outer(check))
	// What IPVS passes on skips the forward hook. A packet that is dropped here
	// leaves no connection, so the next one is asked about too.
	g.Append("tunnel-nat", natHook, g.outer(nft.CtStatus.Lacks(nft.DestTranslated), nft.SourceType.IsNot(nft.Local), check))
}

// keepOuterSource sees that nobody masquerades the tunnel's own packets, which
// inherit the inner packet's mark. Unlike NOTRACK, it costs nothing after a
// flow's first packet, and a host firewall that goes by state still works.
func (g guard) keepOuterSource() {
	g.Append("tunnel-nat", natHook, g.outer(g.dest.In(g.nodes), nft.CtStatus.Lacks(nft.DestTranslated),
		nft.SourceType.Is(nft.Local), nft.KeepSource(g.tunnel.Family)))
}

func (g guard) filtersStrangers() bool { return g.mode != model.Off && !g.tunnel.Authenticated }

// jumpToStranger returns the way for a tunnel packet that is not a peer's.
func (g guard) jumpToStranger() nft.Verdict {
	family := g.tunnel.Family
	strangers := firewall.Named(strangersSet, family)
	g.Sets[strangers] = nft.Set{Key: g.source, Counters: true, Timeout: strangerTimeout, Size: maxStrangers}
	verdict := nft.Rule{nft.Count(strangersDropped), nft.Drop}
	if g.mode == model.Audit {
		verdict = nft.Rule{nft.Count(strangersAudited)}
	}
	return g.Jump(firewall.Named("stranger", family),
		nft.Rule{g.source.In(g.Ranges(sourcesSet, family, g.sources)), nft.Return},
		nft.Rule{g.source.Record(strangers)},
		verdict,
	)
}
