package verdict

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
)

// BuiltinChain returns iptables' name for a point.
func BuiltinChain(point nft.Point) string { return strings.ToUpper(point.String()) }

// InIptables returns what refuses a packet in one flavour's filter table, or nil.
func InIptables(flavor xtables.Flavor, read xtables.Reader, packet Packet) (*Refusal, error) {
	var run func(name string, chain xtables.Chain) outcome
	run = func(name string, chain xtables.Chain) (o outcome) {
		for _, rule := range chain.Rules {
			m := yes
			for _, condition := range rule.Conditions() {
				m = min(m, packet.matches(condition).negatedIf(condition.Negated))
			}
			if m == no {
				continue
			}
			here := &Refusal{Table: flavor.String(), Chain: name, Rule: "rule `" + rule.String() + "`"}
			result := outcome{continues: true}
			switch target := rule.Target(); {
			case target == "ACCEPT" || target == "RETURN":
				result = outcome{accepts: target == "ACCEPT", returns: target == "RETURN"}
			case rule.Refuses():
				result = outcome{refusal: here}
			case target == "NFQUEUE": // A program decides.
				result = outcome{accepts: true, refusal: here}
			case target == "MARK" || target == "CONNMARK":
				packet.marked = true
			default:
				if inner, isChain := read.Follow(rule); isChain {
					if result = run(target, inner); rule.Option("-g").Value == "" {
						result = result.jumpedTo()
					}
				}
			}
			if !o.add(m, here.String(), result) {
				return o
			}
		}
		o.returns = true
		return o
	}
	name := BuiltinChain(packet.Point)
	chain, err := read(name)
	var policy *Refusal
	if chain.Policy == "DROP" {
		policy = &Refusal{Table: flavor.String(), Chain: name}
	}
	return run(name, chain).conclude(policy), err
}

var protocolNames = map[uint8]string{
	unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_SCTP: "sctp", unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_ICMPV6: "ipv6-icmp",
	unix.IPPROTO_IPIP: "ipencap", unix.IPPROTO_GRE: "gre", unix.IPPROTO_ESP: "esp",
}

func (p Packet) matches(option xtables.Option) match {
	switch value := option.Value; option.Flag {
	case "-s":
		return inRange(value, p.Source.Addr())
	case "-d":
		return inRange(value, p.Dest.Addr())
	case "-i":
		return matchIf(isInterface(value, p.In))
	case "-o":
		return matchIf(isInterface(value, p.Out))
	case "-p":
		return matchIf(value == protocolNames[p.Protocol] || value == strconv.Itoa(int(p.Protocol)))
	case "--sport", "--sports":
		return inPorts(value, p.Source.Port())
	case "--dport", "--dports":
		return inPorts(value, p.Dest.Port())
	case "--state", "--ctstate":
		states := strings.Split(value, ",")
		return matchIf(slices.Contains(states, map[bool]string{false: "NEW", true: "ESTABLISHED"}[p.Reply]) || p.Translated && slices.Contains(states, "DNAT"))
	case "--mark":
		if !p.hasUnknownMark() {
			return matchIf(value == "0x0" || strings.HasPrefix(value, "0x0/"))
		}
	case "--dst-type":
		if value == "LOCAL" && p.Point != nft.Output {
			return matchIf(p.Point == nft.Input)
		}
	case "--limit", "--limit-burst", "--nfacct-name":
		return yes
	}
	return maybe
}

func inRange(text string, addr netip.Addr) match {
	prefix, err := netip.ParsePrefix(text)
	if err != nil { // A mask with holes.
		return maybe
	}
	return matchIf(prefix.Contains(addr))
}

func isInterface(pattern, name string) bool {
	start, isWildcard := strings.CutSuffix(pattern, "+")
	return pattern == name || isWildcard && strings.HasPrefix(name, start)
}

// inPorts reads a list such as "22,8000:9000".
func inPorts(list string, port uint16) match {
	if port == 0 {
		return maybe
	}
	return matchIf(slices.ContainsFunc(strings.Split(list, ","), func(span string) bool {
		first, last, _ := strings.Cut(span, ":")
		low, lowErr := strconv.Atoi(first)
		high, highErr := strconv.Atoi(cmp.Or(last, first))
		return lowErr == nil && highErr == nil && low <= int(port) && int(port) <= high
	}))
}
