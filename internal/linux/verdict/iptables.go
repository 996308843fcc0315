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
	run = func(name string, chain xtables.Chain) outcome {
		for _, rule := range chain.Rules {
			if slices.ContainsFunc(rule.Conditions(), packet.fails) {
				continue
			}
			switch target := rule.Target(); {
			case target == "ACCEPT" || target == "RETURN":
				return outcome{accepted: target == "ACCEPT"}
			case rule.Refuses():
				return outcome{refusal: &Refusal{flavor.String(), name, "rule `" + rule.String() + "`"}}
			}
			if inner, isChain := read.Follow(rule); isChain {
				if result := run(rule.Target(), inner); result.final() || rule.Option("-g").Value != "" {
					return result
				}
			}
		}
		return outcome{}
	}
	name := BuiltinChain(packet.Point)
	chain, err := read(name)
	result := run(name, chain)
	if !result.final() && chain.Policy == "DROP" {
		return &Refusal{Table: flavor.String(), Chain: name}, err
	}
	return result.refusal, err
}

var protocolNames = map[uint8]string{unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_IPIP: "ipencap", unix.IPPROTO_GRE: "gre"}

func (p Packet) fails(option xtables.Option) bool {
	var matches bool
	switch value := option.Value; option.Flag {
	case "-s":
		matches = inRange(value, p.Source.Addr())
	case "-d":
		matches = inRange(value, p.Dest.Addr())
	case "-i":
		matches = isInterface(value, p.In)
	case "-o":
		matches = isInterface(value, p.Out)
	case "-p":
		matches = value == protocolNames[p.Protocol] || value == strconv.Itoa(int(p.Protocol))
	case "--sport", "--sports":
		matches = inPorts(value, p.Source.Port())
	case "--dport", "--dports":
		matches = inPorts(value, p.Dest.Port())
	case "--state", "--ctstate":
		matches = slices.Contains(strings.Split(value, ","), "NEW")
	case "--mark":
		matches = value == "0x0" || strings.HasPrefix(value, "0x0/")
	default:
		return true
	}
	return matches == option.Negated
}

func inRange(text string, addr netip.Addr) bool {
	prefix, err := netip.ParsePrefix(text)
	return err == nil && prefix.Contains(addr)
}

func isInterface(pattern, name string) bool {
	start, isWildcard := strings.CutSuffix(pattern, "+")
	return pattern == name || isWildcard && strings.HasPrefix(name, start)
}

// inPorts reads a list such as "22,8000:9000".
func inPorts(list string, port uint16) bool {
	return slices.ContainsFunc(strings.Split(list, ","), func(span string) bool {
		first, last, _ := strings.Cut(span, ":")
		low, lowErr := strconv.Atoi(first)
		high, highErr := strconv.Atoi(cmp.Or(last, first))
		return lowErr == nil && highErr == nil && low <= int(port) && int(port) <= high
	})
}
