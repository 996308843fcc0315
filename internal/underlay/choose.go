// Package underlay decides which interface, address and MTU the node uses to
// reach its peers.
package underlay

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

// maxMTU is the most that a veth or a tunnel takes. The loopback device has one more.
const maxMTU = 65535

// Flags is the operator's say in the choice.
type Flags struct {
	// Interfaces holds names or addresses, and Patterns matches either. The
	// first that fits wins.
	Interfaces []string
	Patterns   []*regexp.Regexp
	// CanReach picks the interface that routes to it.
	CanReach netip.Addr
	// Public is, by family, the address to publish.
	Public [2]netip.Addr
}

func (f Flags) nameInterface() bool {
	return len(f.Interfaces) > 0 || len(f.Patterns) > 0 || f.CanReach.IsValid()
}

// Clues is what the cluster and the past suggest. Arrays are indexed by family.
type Clues struct {
	// Networks are the pods'. A family without one has a say only where no other has.
	Networks subnet.Networks
	// Preferred is the node-public-ip annotation, which overrides Flags.Public.
	Preferred [2]netip.Addr
	// Published is the address that peers know.
	Published [2]netip.Addr
	// Home is where this agent found the node at first. It is taken up again when
	// it can be, so that a link that bounces doesn't move the node for good.
	Home [2]model.Underlay
	// Peers holds a few peers' addresses, and Internal the node's InternalIPs.
	Peers, Internal []netip.Addr
}

// A Router tells which interface and source address lead to dst.
type Router func(dst netip.Addr) (link string, source netip.Addr, err error)

// A Choice is an underlay, with the reason for it.
type Choice struct {
	model.Underlay
	Reason string
}

// Choose picks the underlay for each family. A family in which the node has no
// address gets none; having none in either is an error.
func Choose(host *kernel.Host, route Router, flags Flags, clues Clues) ([2]Choice, error) {
	c := chooser{host: host, route: route, flags: flags, clues: clues}
	for _, family := range subnet.Families {
		if clues.Preferred[family].IsValid() {
			c.flags.Public[family] = clues.Preferred[family]
		}
	}
	var choices [2]Choice
	if flags.nameInterface() {
		named, err := c.inUse().named()
		if err != nil {
			named, err = c.named() // One family's tunnel may carry the other's pods.
		}
		if err != nil {
			return choices, err
		}
		for _, family := range subnet.Families {
			choices[family] = c.choice(family, named)
		}
	} else {
		for _, family := range subnet.Families {
			choices[family] = c.guess(family)
		}
		for family, other := range [...]subnet.Family{subnet.IPv4: subnet.IPv6, subnet.IPv6: subnet.IPv4} {
			if !choices[family].Valid() {
				choices[family] = c.choice(subnet.Family(family), lead{link: choices[other].Interface, reason: "it is the interface for " + other.String()})
			}
		}
	}
	if !choices[subnet.IPv4].Valid() && !choices[subnet.IPv6].Valid() {
		return choices, errors.New("no interface has an address that leads to other nodes; bring the network up, or name the interface with --iface")
	}
	return choices, nil
}

type chooser struct {
	host  *kernel.Host
	route Router
	flags Flags
	clues Clues
}

// inUse returns a chooser that sees only the addresses of the pods' families.
func (c chooser) inUse() chooser {
	host := &kernel.Host{Routes: c.host.Routes}
	for _, link := range c.host.Interfaces {
		link.Addresses = slices.DeleteFunc(slices.Clone(link.Addresses), func(p netip.Prefix) bool { return !c.clues.Networks.Has(subnet.FamilyOf(p.Addr())) })
		host.Interfaces = append(host.Interfaces, link)
	}
	c.host = host
	return c
}

// A lead points to an interface, and perhaps to one of its addresses.
type lead struct {
	link string
	// address was stated or is in use. source is only the kernel's pick, which is
	// the first on the link, and may be a floating one.
	address, source netip.Addr
	reason          string
}

// named follows the flags that name an interface.
func (c chooser) named() (lead, error) {
	for _, name := range c.flags.Interfaces {
		found := lead{link: name, reason: "--iface names it"}
		if addr, err := netip.ParseAddr(name); err == nil {
			found = c.holder(addr, found.reason)
		}
		if link, _ := c.host.Interface(found.link); len(link.Addresses) > 0 {
			return found, nil
		}
	}
	for _, pattern := range c.flags.Patterns {
		if found := c.matching(pattern); found.link != "" {
			return found, nil
		}
	}
	if c.flags.CanReach.IsValid() {
		link, source, err := c.route(c.flags.CanReach)
		if err != nil {
			return lead{}, fmt.Errorf("--iface-can-reach: %w; add a route, or give another address", err)
		}
		return lead{link: link, source: source, reason: "--iface-can-reach leads through it"}, nil
	}
	var have []string
	for _, link := range c.candidates() {
		have = append(have, fmt.Sprintf("%s %s", link.Name, link.Addresses[0].Addr()))
	}
	return lead{}, fmt.Errorf("no interface with an address fits --iface %q or --iface-regex %q; name one of %q", c.flags.Interfaces, c.flags.Patterns, have)
}

// matching tries addresses before names, as Flannel does.
func (c chooser) matching(pattern *regexp.Regexp) lead {
	const reason = "--iface-regex matches it"
	candidates := c.candidates()
	for _, link := range candidates {
		for _, address := range link.Addresses {
			if pattern.MatchString(address.Addr().String()) {
				return lead{link: link.Name, address: address.Addr(), reason: reason}
			}
		}
	}
	for _, link := range candidates {
		if pattern.MatchString(link.Name) {
			return lead{link: link.Name, reason: reason}
		}
	}
	return lead{}
}

// guess follows the first clue that leads to an interface with an address.
func (c chooser) guess(family subnet.Family) Choice {
	const kept = "it holds the address that the node already published"
	leads := []lead{
		c.holder(c.flags.Public[family], "it holds the public address that was asked for"),
		c.holder(c.clues.Home[family].Address, kept),
		{link: c.clues.Home[family].Interface, reason: "the node already used it"},
		c.holder(c.clues.Published[family], kept),
		c.towardsPeers(family),
	}
	for _, addr := range c.clues.Internal {
		if found := c.holder(addr, "it holds the Node's InternalIP"); subnet.FamilyOf(addr) == family && !c.isLoopback(found.link) {
			leads = append(leads, found)
		}
	}
	for _, route := range c.host.Routes { // The kernel lists them best first.
		if route.Dst.Bits() == 0 && subnet.FamilyOf(route.Dst.Addr()) == family {
			leads = append(leads, lead{link: route.Link, reason: "the default route leads through it"})
		}
	}
	for _, l := range leads {
		if choice := c.choice(family, l); choice.Valid() {
			return choice
		}
	}
	return Choice{}
}

// towardsPeers finds the interface that routes to the most peers.
func (c chooser) towardsPeers(family subnet.Family) lead {
	var best lead
	votes := map[string]int{}
	for _, peer := range c.clues.Peers {
		// Under Flannel, machines behind a NAT each all publish the same address.
		if subnet.FamilyOf(peer) != family || c.holder(peer, "").link != "" {
			continue
		}
		link, source, err := c.route(peer)
		if err != nil || kernel.IsOverlay(link) {
			continue
		}
		if votes[link]++; votes[link] > votes[best.link] {
			best = lead{link: link, source: source, reason: "it routes to the peers"}
		}
	}
	return best
}

func (c chooser) isLoopback(name string) bool {
	link, found := c.host.Interface(name)
	return found && link.Index == 1 // In every network namespace.
}

func (c chooser) candidates() []kernel.Interface {
	return slices.DeleteFunc(slices.Clone(c.host.Interfaces), func(link kernel.Interface) bool {
		return len(link.Addresses) == 0 || kernel.IsOverlay(link.Name)
	})
}

func (c chooser) holder(addr netip.Addr, reason string) lead {
	for _, link := range c.candidates() {
		if holds(link, addr) {
			return lead{link: link.Name, address: addr, reason: reason}
		}
	}
	return lead{}
}

func holds(link kernel.Interface, addr netip.Addr) bool {
	return slices.ContainsFunc(link.Addresses, func(p netip.Prefix) bool { return p.Addr() == addr })
}

// choice picks an address on the lead's interface. It is invalid if there is none.
func (c chooser) choice(family subnet.Family, l lead) Choice {
	link, _ := c.host.Interface(l.link)
	preferred := slices.Concat([]netip.Addr{l.address, c.flags.Public[family], c.clues.Published[family]}, c.clues.Internal, []netip.Addr{l.source})
	// A host address comes last: it is often a virtual one that moves between nodes.
	for _, hostOnly := range [...]bool{false, true} {
		for _, address := range link.Addresses {
			if address.IsSingleIP() == hostOnly {
				preferred = append(preferred, address.Addr())
			}
		}
	}
	for _, addr := range preferred {
		if subnet.FamilyOf(addr) != family || !holds(link, addr) {
			continue
		}
		chosen := model.Underlay{Interface: link.Name, Index: link.Index, MTU: min(link.MTU, maxMTU), Address: addr, Public: addr}
		if public := c.flags.Public[family]; public.IsValid() {
			chosen.Public = public
		}
		return Choice{chosen, l.reason}
	}
	return Choice{}
}
