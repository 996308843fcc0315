package hostlocal

import (
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"twill/subnet"
)

// A Range is a run of addresses in one subnet. Once complete has passed, no
// field is zero.
type Range struct {
	Subnet  netip.Prefix `json:"subnet"`
	Start   netip.Addr   `json:"rangeStart,omitzero"`
	End     netip.Addr   `json:"rangeEnd,omitzero"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
}

// A RangeSet gives a pod one address, from any of its ranges.
type RangeSet []Range

// complete checks a range and fills in its defaults.
func (r *Range) complete() error {
	switch {
	case !r.Subnet.IsValid():
		return errors.New(`"subnet" is missing`)
	case r.Subnet.Addr().Is4In6():
		return fmt.Errorf("subnet %s is IPv4 written as IPv6; write it as IPv4", r.Subnet)
	case r.Subnet != r.Subnet.Masked():
		return fmt.Errorf("subnet %s has host bits set; write %s", r.Subnet, r.Subnet.Masked())
	case r.Subnet.Bits() > r.Subnet.Addr().BitLen()-2:
		return fmt.Errorf("subnet %s is too small for a gateway and a pod", r.Subnet)
	}
	first := r.Subnet.Addr().Next()
	r.Start, r.End, r.Gateway = orElse(r.Start, first), orElse(r.End, lastUsable(r.Subnet)), orElse(r.Gateway, first)
	switch {
	case !r.Subnet.Contains(r.Start):
		return fmt.Errorf("rangeStart %s is outside subnet %s", r.Start, r.Subnet)
	case !r.Subnet.Contains(r.End):
		return fmt.Errorf("rangeEnd %s is outside subnet %s", r.End, r.Subnet)
	case r.End.Less(r.Start):
		return fmt.Errorf("rangeEnd %s comes before rangeStart %s", r.End, r.Start)
	case r.Gateway.Is4() != first.Is4():
		return fmt.Errorf("gateway %s and subnet %s are of different families", r.Gateway, r.Subnet)
	}
	return nil
}

func orElse(given, fallback netip.Addr) netip.Addr {
	if given.IsValid() {
		return given.Unmap()
	}
	return fallback
}

// lastUsable returns a subnet's last address, short of IPv4's broadcast address.
func lastUsable(prefix netip.Prefix) netip.Addr {
	last := subnet.LastAddr(prefix)
	if last.Is4() {
		return last.Prev()
	}
	return last
}

func (r Range) contains(addr netip.Addr) bool {
	return r.Subnet.Contains(addr) && !addr.Less(r.Start) && !r.End.Less(addr)
}

func (r Range) overlaps(other Range) bool { return r.contains(other.Start) || other.contains(r.Start) }

func (r Range) String() string { return r.Start.String() + "-" + r.End.String() }

func (s RangeSet) String() string {
	names := make([]string, len(s))
	for i, r := range s {
		names[i] = r.String()
	}
	return strings.Join(names, ",")
}

// completeAll checks range sets, each alone and against one another.
func completeAll(sets []RangeSet) error {
	var seen []Range
	for _, set := range sets {
		if len(set) == 0 {
			return errors.New("a list of ranges is empty")
		}
		for i := range set {
			r := &set[i]
			if err := r.complete(); err != nil {
				return err
			}
			if subnet.FamilyOf(r.Start) != subnet.FamilyOf(set[0].Start) {
				return fmt.Errorf("%s and %s are of different families; give each its own list", set[0].Subnet, r.Subnet)
			}
			if clash := slices.IndexFunc(seen, r.overlaps); clash >= 0 {
				return fmt.Errorf("%s overlaps %s", r, seen[clash])
			}
			seen = append(seen, *r)
		}
	}
	return nil
}

// index returns the position of the range that holds addr, or -1.
func (s RangeSet) index(addr netip.Addr) int {
	return slices.IndexFunc(s, func(r Range) bool { return r.contains(addr) })
}

func (s RangeSet) contains(addr netip.Addr) bool { return s.index(addr) >= 0 }

// after yields each address that a pod may have, once, starting after last and
// wrapping around. A freed address so stays unused for as long as possible.
func (s RangeSet) after(last netip.Addr) iter.Seq[netip.Addr] {
	if !s.contains(last) {
		last = s[len(s)-1].End
	}
	return func(yield func(netip.Addr) bool) {
		for addr, i := last, s.index(last); ; {
			if addr == s[i].End {
				i = (i + 1) % len(s)
				addr = s[i].Start
			} else {
				addr = addr.Next()
			}
			if addr != s[i].Gateway && !yield(addr) || addr == last {
				return
			}
		}
	}
}
