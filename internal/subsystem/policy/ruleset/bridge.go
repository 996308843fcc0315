package ruleset

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

const (
	// beforeIPHooks is earlier than br_netfilter, which shows frames to the inet table.
	beforeIPHooks = -200

	sourceMACOffset, etherTypeOffset, vlanIDOffset = 6, 12, 14

	// The ports of all endpoints, and of those that are open to ingress.
	portSet, openSet = "ports", "open-ports"
	// What is taken, and by which port.
	macSet, portMACSet         = "macs", "port-macs"
	addressSet, portAddressSet = "addresses", "port-addresses"
	// senderSet has all three together, so that an honest packet takes one lookup.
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
	fromKnownPort = nft.InIndex.In(portSet)
	fromOtherPort = nft.InIndex.NotIn(portSet)
	forged        = nft.Goto(forgeries)

	linkLocal = netip.MustParsePrefix("fe80::/10")
)

// Bridge returns the table that ties addresses to ports.
//
// The table sees every bridge, and not all kernels can say which one a port is
// on. So a port without an endpoint is left alone, unless it uses what an
// endpoint holds. A new pod can thus answer its node, which is all that the inet
// table lets it do.
func Bridge(plan *policy.Plan, audit bool) nft.Ruleset {
	d := newDraft(plan, audit)
	d.discovery()
	d.bindings()
	d.checkSenders()
	if !audit {
		d.checkReceivers()
	}
	d.rule(forgeries, nft.InIndex.In(forgeries))
	d.rule(forgeries, nft.Count(forgeries), d.refuse)
	return d.Ruleset
}

// sender reads a frame's port, its source MAC with the EtherType after it, and
// its source address. The type stands in the two bytes by which a key pads a
// MAC, so the lookup itself rules out other protocols and tagged frames.
func sender(family subnet.Family) nft.Field {
	return nft.Concat(nft.InIndex, nft.Link(sourceMACOffset, 8), nft.Source(family).Unchecked())
}

func senderKey(endpoint policy.Endpoint, addr netip.Addr) nft.Element {
	macAndType := binary.BigEndian.AppendUint16(endpoint.MAC[:], nft.EtherTypeOf(subnet.FamilyOf(addr)))
	return nft.Key(portValue(endpoint.Port), nft.Bytes(macAndType...), nft.Addr(addr))
}

func portValue(port int) nft.Value { return nft.Number(uint32(port)) }

func bindingKey(port int, addr netip.Addr) nft.Element {
	return nft.Key(portValue(port), nft.Addr(addr))
}

func (d *draft) bindings() {
	d.Sets[portSet] = nft.Set{Key: nft.InIndex}
	d.Sets[openSet] = nft.Set{Key: nft.InIndex}
	d.Sets[forgeries] = nft.Set{Key: nft.InIndex, Counters: true}
	d.Sets[macSet] = nft.Set{Key: nft.SourceMAC}
	d.Sets[portMACSet] = nft.Set{Key: nft.Concat(nft.InIndex, nft.SourceMAC)}
	for _, family := range d.families {
		gateway := addressKey(subnet.Gateway(d.plan.Subnets[family]).Addr())
		d.Sets[inFamily(addressSet, family)] = nft.Set{Key: nft.Source(family), Elements: []nft.Element{gateway}}
		d.Sets[inFamily(portAddressSet, family)] = nft.Set{Key: nft.Concat(nft.InIndex, nft.Source(family)), Size: mostAddresses}
		d.Sets[inFamily(senderSet, family)] = nft.Set{Key: nft.Concat(nft.InIndex, nft.SourceMAC, nft.Source(family)), Size: mostAddresses}
	}
	for _, endpoint := range d.plan.Endpoints {
		port, mac := portValue(endpoint.Port), nft.Bytes(endpoint.MAC[:]...)
		d.add(portSet, nft.Key(port))
		d.add(forgeries, nft.Key(port))
		d.add(macSet, nft.Key(mac))
		d.add(portMACSet, nft.Key(port, mac))
		if endpoint.Open(policy.Ingress) {
			d.add(openSet, nft.Key(port))
		}
		for _, addr := range endpoint.Addresses {
			d.add(inFamily(addressSet, subnet.FamilyOf(addr)), addressKey(addr))
			d.add(inFamily(portAddressSet, subnet.FamilyOf(addr)), bindingKey(endpoint.Port, addr))
			d.add(inFamily(senderSet, subnet.FamilyOf(addr)), senderKey(endpoint, addr))
		}
	}
}

// checkSenders lets an endpoint speak only for itself, and no other port speak for it.
func (d *draft) checkSenders() {
	const name, tagged = "senders", "tagged"
	d.hook(name, nft.Prerouting, beforeIPHooks)
	for _, family := range d.families {
		if family == subnet.IPv6 {
			d.rule(name, nft.IsFamily(family), isICMPv6, icmpType.Is(nft.Bytes(neighborAdvertisement)),
				advertised.In(inFamily(addressSet, family)), nft.Concat(nft.InIndex, advertised).NotIn(inFamily(portAddressSet, family)), forged)
		}
		d.rule(name, sender(family).In(inFamily(senderSet, family)), nft.Accept)
	}

	// br_netfilter overlooks tagged frames, and receivers take VLAN 0 for no tag at all.
	for _, tag := range []uint16{unix.ETH_P_8021Q, unix.ETH_P_8021AD} {
		d.rule(name, nft.Link(etherTypeOffset, 2).Is(nft.Port(tag)), nft.Jump(tagged))
	}
	d.rule(tagged, fromKnownPort, forged)
	d.rule(tagged, fromVeth, nft.Link(vlanIDOffset, 2).Clear(0x0f, 0xff), forged)

	// A pod may change its MAC, as the tuning plugin does, but not to another's.
	d.rule(name, nft.Concat(nft.InIndex, nft.SourceMAC).NotIn(portMACSet), nft.SourceMAC.In(macSet), forged)

	for _, family := range d.families {
		taken, bound := inFamily(addressSet, family), inFamily(portAddressSet, family)
		d.rule(name, nft.Concat(nft.InIndex, nft.Source(family)).In(bound), nft.Accept)
		d.rule(name, nft.Source(family).In(taken), forged)
		if family == subnet.IPv4 {
			d.rule(name, isARP, nft.Concat(nft.InIndex, arpSender).In(bound), nft.Accept)
			d.rule(name, isARP, arpSender.In(taken), forged)
		}
	}
	d.rule(name, fromOtherPort, nft.Accept)
	d.rule(name, nft.Source(subnet.IPv6).Is(nft.Prefix(linkLocal)), nft.Jump(discoveryChain))
	d.rule(name, nft.Source(subnet.IPv6).Is(nft.Addr(netip.IPv6Unspecified())), nft.Jump(discoveryChain))
	d.rule(name, forged)
}

// checkReceivers delivers a packet for an endpoint's address to its port alone,
// so that rules for an address never serve whoever holds it next. Broadcasts,
// and all else that the inet table can't put a pod's name to, reach only open pods.
func (d *draft) checkReceivers() {
	const fromNode, between = "from-node", "between-pods"
	d.hook(fromNode, nft.Output, beforeIPHooks)
	d.hook(between, nft.Forward, beforeIPHooks)
	for _, family := range d.families {
		toOwner := nft.Concat(nft.OutIndex, nft.Dest(family)).In(inFamily(portAddressSet, family))
		d.rule(fromNode, toOwner, nft.Accept)
		d.rule(fromNode, nft.Dest(family).In(inFamily(addressSet, family)), nft.Drop)
		d.rule(between, toOwner, nft.Accept)
	}
	d.rule(between, fromOtherPort, nft.OutIndex.NotIn(portSet), nft.Accept)
	d.rule(between, isARP, nft.Accept)
	d.rule(between, nft.Jump(discoveryChain))
	for _, family := range d.families {
		d.rule(between, fromKnownPort, nft.OutIndex.In(openSet), nft.Dest(family).NotIn(inFamily(addressSet, family)), nft.Accept)
	}
	d.rule(between, nft.Drop)
}
