package podrules

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"net"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/cnistate"
	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/subnet"
)

const tableName = "twill_cni"

// Tables lists the plugin's tables: that for IP, and that for macspoofchk.
var Tables = [...]nft.ID{{Family: nft.Inet, Name: tableName}, {Family: nft.Bridge, Name: tableName}}

// DefaultMarkBit is the bit of the packet mark that asks for a host port's client
// to be masqueraded. It is the one that the reference plugin takes.
const DefaultMarkBit = 13

// Loopback4 holds localhost's IPv4 addresses.
var Loopback4 = netip.MustParsePrefix("127.0.0.0/8")

var multicast = [2]netip.Prefix{netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("ff00::/8")}

// The names of the sets, by family where they hold addresses.
var (
	boundPorts   = [2]string{"bound_ports4", "bound_ports6"}
	openPorts    = [2]string{"ports4", "ports6"}
	untranslated = [2]string{"untranslated4", "untranslated6"}
	ownAddresses = [2]string{"node_addresses4", "node_addresses6"}
	masqueraded  = [2]string{"masqueraded4", "masqueraded6"}
)

// The names of the chains that are the same for any entries.
const (
	hostPorts     = "host_ports"
	prerouting    = "prerouting"
	output        = "output"
	postrouting   = "postrouting"
	loopbackGuard = "loopback_guard"
)

// invalidGuard is there only while some pod has ipMasq.
const invalidGuard = "invalid_guard"

const (
	guardedLinks = "guarded_links"
	checkedLinks = "checked_links"
	allowedMACs  = "allowed_macs"
)

// plan returns the content of Tables for some entries, oldest first. A table
// that none of them needs has no chains.
func plan(entries []cnistate.RuleEntry, s settings) [len(Tables)]nft.Ruleset {
	ip, frames := builder{frame: func() nft.Ruleset { return ipFrame(s) }}, builder{frame: bridgeFrame}
	// Newest first, since the first to ask for a key keeps it.
	for i := len(entries) - 1; i >= 0; i-- {
		e := entries[i]
		if e.Damaged() {
			ip.start()
		}
		for _, port := range e.Ports {
			ip.addPort(e, port)
		}
		for _, address := range e.Masquerade {
			ip.addMasquerade(address, e.Exempt)
		}
		if e.Kind == cnistate.LoopbackRules {
			ip.add(guardedLinks, nft.Key(nft.Name(e.HostLink)))
		}
		if mac, err := net.ParseMAC(e.OnlyMAC); err == nil {
			frames.add(checkedLinks, nft.Key(nft.Name(e.HostLink)))
			frames.add(allowedMACs, nft.Key(nft.Name(e.HostLink), nft.Bytes(mac...)))
		}
	}
	return [...]nft.Ruleset{ip.Ruleset, frames.Ruleset}
}

// ipFrame returns the part of the IP table that is the same for any entries.
func ipFrame(s settings) nft.Ruleset {
	source4, dest4 := nft.Source(subnet.IPv4), nft.Dest(subnet.IPv4)
	toHostPorts := nft.Rule{nft.DestType.Is(nft.Local), nft.Jump(hostPorts)}
	// IPv6 has no way to send localhost's packets to a pod.
	notLocalhost6 := nft.Rule{nft.Dest(subnet.IPv6).Is(nft.Addr(netip.IPv6Loopback())), nft.Return}

	sets := map[string]nft.Set{guardedLinks: {Key: nft.InName}}
	var lookups []nft.Rule
	leaving := []nft.Rule{{nft.Mark.Has(s.marks), nft.CtStatus.Has(nft.DestTranslated), nft.Masquerade(false)}}
	for _, f := range subnet.Families {
		open, bound := nft.Concat(nft.Protocol, nft.DestPort), nft.Concat(nft.Dest(f), nft.Protocol, nft.DestPort)
		sets[boundPorts[f]] = nft.Set{Key: bound, Verdicts: true}
		sets[openPorts[f]] = nft.Set{Key: open, Verdicts: true}
		sets[masqueraded[f]] = nft.Set{Key: nft.Source(f), Verdicts: true}
		if s.listed {
			sets[ownAddresses[f]] = addressSet(f, s.addresses)
			other := nft.Rule{nft.Dest(f).NotIn(ownAddresses[f]), nft.Return}
			if f == subnet.IPv4 {
				other = append(nft.Rule{dest4.IsNot(nft.Prefix(Loopback4))}, other...)
			}
			lookups = append(lookups, other)
		}
		sets[untranslated[f]] = nft.Set{Key: nft.Source(f), Verdicts: true}
		lookups = append(lookups, nft.Rule{bound.Map(boundPorts[f])}, nft.Rule{nft.IsFamily(f), open.Map(openPorts[f])})
		leaving = append(leaving, nft.Rule{nft.Source(f).Map(masqueraded[f])})
	}
	return nft.Ruleset{Sets: sets, Chains: map[string]nft.Chain{
		hostPorts: {Rules: lookups},
		prerouting: {Hook: nft.NAT(nft.Prerouting, priority.HostPorts), Rules: []nft.Rule{
			// Translation comes before the kernel refuses such packets, and would let
			// the network reach a port that is bound to localhost.
			{dest4.Is(nft.Prefix(Loopback4)), nft.Return}, notLocalhost6, toHostPorts,
		}},
		output:      {Hook: nft.NAT(nft.Output, priority.HostPorts), Rules: []nft.Rule{notLocalhost6, toHostPorts}},
		postrouting: {Hook: nft.NAT(nft.Postrouting, priority.PluginMasquerade), Rules: leaving},
		loopbackGuard: {Hook: nft.Filter(nft.Prerouting, priority.LoopbackGuard), Rules: []nft.Rule{
			{dest4.Is(nft.Prefix(Loopback4)), nft.InName.In(guardedLinks), nft.Drop},
			{source4.Is(nft.Prefix(Loopback4)), nft.InName.In(guardedLinks), nft.Drop},
		}},
	}}
}

func addressSet(f subnet.Family, addresses []netip.Addr) nft.Set {
	set := nft.Set{Key: nft.Dest(f)}
	for _, addr := range slices.Compact(slices.SortedFunc(slices.Values(addresses), netip.Addr.Compare)) {
		if subnet.FamilyOf(addr) == f {
			set.Elements = append(set.Elements, nft.Key(nft.Addr(addr)))
		}
	}
	return set
}

// bridgeFrame returns the part of the bridge table that is the same for any entries.
func bridgeFrame() nft.Ruleset {
	sender := nft.Concat(nft.InName, nft.SourceMAC)
	return nft.Ruleset{
		Sets: map[string]nft.Set{checkedLinks: {Key: nft.InName}, allowedMACs: {Key: sender}},
		Chains: map[string]nft.Chain{"mac_guard": {
			Hook:  nft.Filter(nft.Prerouting, priority.MACGuard),
			Rules: []nft.Rule{{nft.InName.In(checkedLinks), sender.NotIn(allowedMACs), nft.Drop}},
		}},
	}
}

// A builder fills a table, starting from its frame once there is anything to put in it.
type builder struct {
	nft.Ruleset
	frame func() nft.Ruleset
	taken map[member]bool
}

type member struct {
	set string
	key nft.Element
}

func (b *builder) start() {
	if b.taken == nil {
		b.Ruleset, b.taken = b.frame(), map[member]bool{}
	}
}

// add puts a key in a set unless it is there.
func (b *builder) add(setName string, key nft.Element) { b.addJump(setName, key, "") }

// addJump is add for a map, whose key leads to a chain of the rules.
func (b *builder) addJump(setName string, key nft.Element, chainPrefix string, rules ...nft.Rule) {
	b.start()
	if b.taken[member{setName, key}] {
		return
	}
	b.taken[member{setName, key}] = true
	if len(rules) > 0 {
		// A chain is named for its content, so it is never changed, and can be shared.
		digest := fnv.New64a()
		_, _ = fmt.Fprint(digest, rules) // A hash takes anything.
		name := fmt.Sprintf("%s%016x", chainPrefix, digest.Sum64())
		b.Chains[name], key = nft.Chain{Rules: rules}, key.To(nft.Goto(name))
	}
	set := b.Sets[setName]
	set.Elements = append(set.Elements, key)
	b.Sets[setName] = set
}

// portChainPrefix ties a host port's chain to its entry's file, in case that is ever damaged.
func portChainPrefix(e cnistate.RuleEntry) string {
	return fmt.Sprintf("nat_%.8s_", filepath.Base(e.Path()))
}

func (b *builder) addPort(e cnistate.RuleEntry, p cnistate.HostPort) {
	f := subnet.FamilyOf(p.Pod.Addr())
	var rules []nft.Rule
	for _, clients := range p.Masqueraded {
		if clients.Bits() == 0 {
			rules = append(rules, nft.Rule{setMark(markOf(e))})
		} else {
			rules = append(rules, nft.Rule{nft.Source(f).Is(nft.Prefix(clients)), setMark(markOf(e))})
		}
	}
	rules = append(rules, nft.Rule{nft.IsFamily(f), nft.Protocol.Is(nft.Proto(p.Protocol)), dnat(p.Pod)})
	if p.Host.Addr().IsUnspecified() {
		b.addJump(openPorts[f], nft.Key(nft.Proto(p.Protocol), nft.Port(p.Host.Port())), portChainPrefix(e), rules...)
	} else {
		b.addJump(boundPorts[f], nft.Key(nft.Addr(p.Host.Addr()), nft.Proto(p.Protocol), nft.Port(p.Host.Port())), portChainPrefix(e), rules...)
	}
}

func (b *builder) addMasquerade(address netip.Prefix, exempt []netip.Prefix) {
	f := subnet.FamilyOf(address.Addr())
	var rule nft.Rule
	for _, network := range append([]netip.Prefix{address.Masked(), multicast[f]}, exempt...) {
		if subnet.FamilyOf(network.Addr()) == f {
			rule = append(rule, nft.Dest(f).IsNot(nft.Prefix(network)))
		}
	}
	b.addJump(masqueraded[f], nft.Key(nft.Addr(address.Addr())), "nat_", append(slices.Clip(rule), nft.Masquerade(true)))

	// NAT passes over a packet of no connection, such as a reset after a flush of conntrack.
	b.addJump(untranslated[f], nft.Key(nft.Addr(address.Addr())), "nat_", append(rule, nft.Drop))
	b.Chains[invalidGuard] = nft.Chain{Hook: nft.Filter(nft.Forward, priority.Filter), Rules: []nft.Rule{
		{nft.CtState.Has(nft.Invalid), nft.Source(subnet.IPv4).Map(untranslated[subnet.IPv4])},
		{nft.CtState.Has(nft.Invalid), nft.Source(subnet.IPv6).Map(untranslated[subnet.IPv6])},
	}}
}

func setMark(bit uint32) nft.Expr {
	return nft.Raw(fmt.Sprintf("meta mark set meta mark | %#x", bit),
		&expr.Meta{Key: expr.MetaKeyMARK, Register: unix.NFT_REG_1},
		&expr.Bitwise{
			SourceRegister: unix.NFT_REG_1, DestRegister: unix.NFT_REG_1, Len: 4,
			Mask: binary.NativeEndian.AppendUint32(nil, ^bit), Xor: binary.NativeEndian.AppendUint32(nil, bit),
		},
		&expr.Meta{Key: expr.MetaKeyMARK, Register: unix.NFT_REG_1, SourceRegister: true})
}

func dnat(to netip.AddrPort) nft.Expr {
	f := subnet.FamilyOf(to.Addr())
	return nft.Raw(fmt.Sprintf("dnat %s to %s", [...]string{"ip", "ip6"}[f], to),
		&expr.Immediate{Register: unix.NFT_REG_1, Data: to.Addr().AsSlice()},
		&expr.Immediate{Register: unix.NFT_REG_2, Data: binary.BigEndian.AppendUint16(nil, to.Port())},
		&expr.NAT{
			Type: expr.NATTypeDestNAT, Family: [...]uint32{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}[f],
			RegAddrMin: unix.NFT_REG_1, RegProtoMin: unix.NFT_REG_2,
		})
}
