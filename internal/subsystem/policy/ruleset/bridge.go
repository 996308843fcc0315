package ruleset

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

const (
	etherTypeOffset, vlanIDOffset = 12, 14

	// The ports of all endpoints, and of those that are open to ingress.
	portSet, openSet = "ports", "open-ports"
	// What is taken, and by which port.
	macSet, portMACSet         = "macs", "port-macs"
	addressSet, portAddressSet = "addresses", "bindings"
	// senderSet has all three together, so that a valid packet takes one lookup.
	senderSet = "senders"
	// forgeries names a chain, its counter, and the set that counts by port. The
	// inet table has such a counter too, for what does not come through the bridge.
	forgeries = "forgeries"
)

var (
	isARP         = nft.EtherType.Is(nft.Port(unix.ETH_P_ARP))
	arpSender     = nft.Network(14, 4)
	advertised    = nft.Transport(8, 16)
	fromVeth      = nft.InName.Is(nft.NamePrefix("veth"))
	fromKnownPort = nft.InName.In(portSet)
	fromOtherPort = nft.InName.NotIn(portSet)
	forged        = nft.Goto(forgeries)

	linkLocal = netip.MustParsePrefix("fe80::/10")
)

// Bridge returns the table that ties addresses to ports.
//
// The table sees every bridge, and not all kernels can say which one a port is
// on. So a port without an endpoint is left alone, unless it uses what an
// endpoint holds. A new pod can thus answer its node, which is all that the inet
// table lets it do.
//
// Ports go by name, since nft cannot load a saved ruleset with the index of one that has gone.
func Bridge(plan *policy.Plan, audit bool) nft.Ruleset {
	b := newBuilder(plan, audit)
	b.discovery()
	b.bindings()
	b.checkSenders()
	if !audit {
		b.checkReceivers()
	}
	b.rule(forgeries, nft.InName.In(forgeries))
	b.rule(forgeries, nft.Count(forgeries), b.deny)
	return b.Ruleset
}

func sender(family subnet.Family) nft.Field {
	return nft.Concat(nft.InName, nft.SourceMAC, nft.Source(family))
}

func bindingKey(port string, addr netip.Addr) nft.Element {
	return nft.Key(nft.Name(port), nft.Addr(addr))
}

func (b *builder) bindings() {
	b.Sets[portSet] = nft.Set{Key: nft.InName}
	b.Sets[openSet] = nft.Set{Key: nft.InName}
	b.Sets[forgeries] = nft.Set{Key: nft.InName, Counters: true}
	b.Sets[macSet] = nft.Set{Key: nft.SourceMAC}
	b.Sets[portMACSet] = nft.Set{Key: nft.Concat(nft.InName, nft.SourceMAC)}
	for _, family := range b.families {
		gateway := addressKey(subnet.Gateway(b.plan.Subnets[family]).Addr())
		b.Sets[inFamily(addressSet, family)] = nft.Set{Key: nft.Source(family), Elements: []nft.Element{gateway}}
		b.Sets[inFamily(portAddressSet, family)] = nft.Set{Key: nft.Concat(nft.InName, nft.Source(family)), Size: mostAddresses}
		b.Sets[inFamily(senderSet, family)] = nft.Set{Key: sender(family), Size: mostAddresses}
	}
	for _, endpoint := range b.plan.Endpoints {
		port, mac := nft.Name(endpoint.PortName), nft.Bytes(endpoint.MAC[:]...)
		b.add(portSet, nft.Key(port))
		b.add(forgeries, nft.Key(port))
		b.add(macSet, nft.Key(mac))
		b.add(portMACSet, nft.Key(port, mac))
		if endpoint.Open(policy.Ingress) {
			b.add(openSet, nft.Key(port))
		}
		for _, addr := range endpoint.Addresses {
			b.add(inFamily(addressSet, subnet.FamilyOf(addr)), addressKey(addr))
			b.add(inFamily(portAddressSet, subnet.FamilyOf(addr)), bindingKey(endpoint.PortName, addr))
			b.add(inFamily(senderSet, subnet.FamilyOf(addr)), nft.Key(port, mac, nft.Addr(addr)))
		}
	}
}

// checkSenders lets an endpoint use only its own addresses, and no other port use them.
func (b *builder) checkSenders() {
	const name, tagged = "senders", "tagged"
	b.hook(name, nft.Prerouting, priority.PolicyBridge)

	// br_netfilter overlooks tagged frames, and receivers take VLAN 0 for no tag at all.
	for _, tag := range []uint16{unix.ETH_P_8021Q, unix.ETH_P_8021AD} {
		b.rule(name, nft.Link(etherTypeOffset, 2).Is(nft.Port(tag)), nft.Jump(tagged))
	}
	b.rule(tagged, fromKnownPort, forged)
	b.rule(tagged, fromVeth, nft.Link(vlanIDOffset, 2).Clear(0x0f, 0xff), forged)

	for _, family := range b.families {
		if family == subnet.IPv6 {
			b.rule(name, nft.IsFamily(family), isICMPv6, icmpType.Is(nft.Bytes(neighborAdvertisement)), nft.Jump(b.checkAdvertisements()))
		}
		b.rule(name, sender(family).In(inFamily(senderSet, family)), nft.Accept)
	}

	// A pod may change its MAC, as the tuning plugin does, but not to another's.
	b.rule(name, nft.Concat(nft.InName, nft.SourceMAC).NotIn(portMACSet), nft.SourceMAC.In(macSet), forged)

	for _, family := range b.families {
		taken, bound := inFamily(addressSet, family), inFamily(portAddressSet, family)
		b.rule(name, nft.Concat(nft.InName, nft.Source(family)).In(bound), nft.Accept)
		b.rule(name, nft.Source(family).In(taken), forged)
		if family == subnet.IPv4 {
			b.rule(name, isARP, nft.Concat(nft.InName, arpSender).In(bound), nft.Accept)
			b.rule(name, isARP, arpSender.In(taken), forged)
		}
	}
	b.rule(name, fromOtherPort, nft.Accept)
	for _, endpoint := range b.plan.Endpoints {
		for _, prefix := range endpoint.Routed {
			b.rule(name, nft.InName.Is(nft.Name(endpoint.PortName)), sourceIn(prefix), nft.Accept)
		}
	}
	b.rule(name, nft.Source(subnet.IPv6).Is(nft.Prefix(linkLocal)), nft.Jump(discoveryChain))
	b.rule(name, nft.Source(subnet.IPv6).Is(nft.Addr(netip.IPv6Unspecified())), nft.Jump(discoveryChain))
	b.rule(name, forged)
}

// checkAdvertisements returns a chain that lets only an address's own port advertise
// it. It has a rule for each, since nft cannot load a set lookup of that field.
func (b *builder) checkAdvertisements() (name string) {
	name = "advertisements"
	b.rule(name, advertised.Is(nft.Addr(subnet.Gateway(b.plan.Subnets[subnet.IPv6]).Addr())), forged)
	for _, endpoint := range b.plan.Endpoints {
		for _, addr := range endpoint.Addresses {
			if addr.Is6() {
				b.rule(name, advertised.Is(nft.Addr(addr)), nft.InName.IsNot(nft.Name(endpoint.PortName)), forged)
			}
		}
	}
	return name
}

// checkReceivers delivers a packet for an endpoint's address to its port alone,
// so that rules for an address never serve whoever holds it next. Broadcasts,
// and all else that the inet table can't put a pod's name to, reach only open pods.
func (b *builder) checkReceivers() {
	const fromNode, between = "from-node", "between-pods"
	b.hook(fromNode, nft.Output, priority.PolicyBridge)
	b.hook(between, nft.Forward, priority.PolicyBridge)
	for _, family := range b.families {
		toOwner := nft.Concat(nft.OutName, nft.Dest(family)).In(inFamily(portAddressSet, family))
		b.rule(fromNode, toOwner, nft.Accept)
		b.rule(fromNode, nft.Dest(family).In(inFamily(addressSet, family)), nft.Drop)
		b.rule(between, toOwner, nft.Accept)
	}
	b.rule(between, fromOtherPort, nft.OutName.NotIn(portSet), nft.Accept)
	for _, endpoint := range b.plan.Endpoints {
		for _, prefix := range endpoint.Routed {
			b.rule(between, nft.OutName.Is(nft.Name(endpoint.PortName)), ownIn(policy.Ingress, original, prefix), nft.Accept)
		}
	}
	b.rule(between, isARP, nft.Accept)
	b.rule(between, nft.Jump(discoveryChain))
	for _, family := range b.families {
		b.rule(between, fromKnownPort, nft.OutName.In(openSet), nft.Dest(family).NotIn(inFamily(addressSet, family)), nft.Accept)
	}
	b.rule(between, nft.Drop)
}
