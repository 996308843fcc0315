package subnet

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// maxRanges bounds a list of ranges, far above real use.
const maxRanges = 1024

// Networks is a list of address ranges, of either family.
type Networks []netip.Prefix

// Of returns the ranges of one family.
func (n Networks) Of(family Family) Networks {
	return slices.DeleteFunc(slices.Clone(n), func(p netip.Prefix) bool { return FamilyOf(p.Addr()) != family })
}

// Has reports whether any range is of the family.
func (n Networks) Has(family Family) bool {
	return slices.ContainsFunc(n, func(p netip.Prefix) bool { return FamilyOf(p.Addr()) == family })
}

// Covers reports whether all of inner lies in one of the ranges.
func (n Networks) Covers(inner netip.Prefix) bool {
	return slices.ContainsFunc(n, func(p netip.Prefix) bool { return Covers(p, inner) })
}

// Contains reports whether addr lies in one of the ranges.
func (n Networks) Contains(addr netip.Addr) bool { return n.Covers(Host(addr)) }

// ParseNetworks reads a comma-separated list of ranges. A bare address is a
// range of one, and host bits are cleared.
func ParseNetworks(list string) (Networks, error) {
	if strings.Count(list, ",") >= maxRanges {
		return nil, fmt.Errorf("more than %d ranges; merge them into wider ones", maxRanges)
	}
	var networks Networks
	for text := range strings.SplitSeq(list, ",") {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		network, err := netip.ParsePrefix(text)
		if addr, addrErr := netip.ParseAddr(text); addrErr == nil {
			network, err = Host(addr), nil
		}
		if err != nil || network.Addr().Is4In6() {
			return nil, fmt.Errorf("%q is not an address range; write it like 10.244.0.0/16 or fd00:10:244::/56", text)
		}
		if network = network.Masked(); !slices.Contains(networks, network) {
			networks = append(networks, network)
		}
	}
	return networks, nil
}

// String returns the ranges in the form that ParseNetworks reads.
func (n Networks) String() string {
	texts := make([]string, len(n))
	for i, network := range n {
		texts[i] = network.String()
	}
	return strings.Join(texts, ",")
}

// UnmarshalJSON reads a list of ranges, or one string with commas.
func (n *Networks) UnmarshalJSON(text []byte) error {
	list := make([]string, 1)
	if json.Unmarshal(text, &list[0]) != nil && json.Unmarshal(text, &list) != nil {
		return errors.New(`want a range in quotes, such as "10.244.0.0/16", or a list of them`)
	}
	var err error
	*n, err = ParseNetworks(strings.Join(list, ","))
	return err
}

// Set adds the ranges of a comma-separated list, as a command-line flag does.
func (n *Networks) Set(list string) error {
	more, err := ParseNetworks(list)
	*n = append(*n, more...)
	return err
}

// Type names the flag's value in help.
func (n *Networks) Type() string { return "ranges" }
