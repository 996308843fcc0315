package prefixset_test

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"twill/internal/prefixset"
)

// fewest covers the members' addresses within p by halving it, with no shortcut.
func fewest(p netip.Prefix, members map[netip.Prefix]bool) []netip.Prefix {
	if members[p] {
		return []netip.Prefix{p}
	} else if p.IsSingleIP() {
		return nil
	}
	upper := p.Addr()
	for range 1 << (p.Addr().BitLen() - p.Bits() - 1) {
		upper = upper.Next()
	}
	halves := []netip.Prefix{netip.PrefixFrom(p.Addr(), p.Bits()+1), netip.PrefixFrom(upper, p.Bits()+1)}
	if ranges := slices.Concat(fewest(halves[0], members), fewest(halves[1], members)); !slices.Equal(ranges, halves) {
		return ranges
	}
	return []netip.Prefix{p}
}

func TestRangesAreTheFewestAndChangesAddUp(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		all := netip.MustParsePrefix(rapid.SampledFrom([]string{"10.0.0.0/28", "fd00::/124"}).Draw(t, "range"))
		var set prefixset.Set
		members, taken := map[netip.Prefix]bool{}, map[netip.Prefix]bool{}
		for range 60 {
			addr := all.Addr()
			for range rapid.IntRange(0, 15).Draw(t, "offset") {
				addr = addr.Next()
			}
			p := netip.PrefixFrom(addr, addr.BitLen()-rapid.IntRange(0, 4).Draw(t, "size")).Masked()
			if members[p] = rapid.Bool().Draw(t, "add"); members[p] {
				set.Add(p)
			} else {
				set.Remove(p)
			}
			want := fewest(all, members)
			if got := slices.Collect(set.Ranges()); !slices.Equal(got, want) {
				t.Fatalf("%v gives %v, want %v", members, got, want)
			}
			if rapid.Bool().Draw(t, "take") {
				added, removed := set.Take()
				for _, p := range added {
					taken[p] = true
				}
				maps.DeleteFunc(taken, func(p netip.Prefix, _ bool) bool { return slices.Contains(removed, p) })
				if got := slices.SortedFunc(maps.Keys(taken), netip.Prefix.Compare); !slices.Equal(got, slices.SortedFunc(slices.Values(want), netip.Prefix.Compare)) {
					t.Fatalf("the changes add up to %v, want %v", got, want)
				}
			}
		}
	})
}
