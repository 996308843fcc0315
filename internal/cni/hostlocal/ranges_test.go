package hostlocal

import (
	"encoding/json"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestRoundRobinVisitsEachAddressOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base := rapid.SampledFrom([]string{"10.0.0.0", "255.255.255.0", "fd00::"}).Draw(t, "base")
		nth := func(n int) netip.Addr {
			bytes := netip.MustParseAddr(base).AsSlice()
			bytes[len(bytes)-1] = byte(n)
			addr, _ := netip.AddrFromSlice(bytes)
			return addr
		}
		var set RangeSet
		var want []netip.Addr
		for _, block := range rapid.SliceOfNDistinct(rapid.IntRange(0, 15), 1, 4, rapid.ID).Draw(t, "blocks") {
			first := 16 * block
			start := rapid.IntRange(first, first+15).Draw(t, "start")
			end := rapid.IntRange(start, first+15).Draw(t, "end")
			gateway := rapid.IntRange(first, first+15).Draw(t, "gateway")
			set = append(set, Range{netip.PrefixFrom(nth(first), nth(0).BitLen()-4), nth(start), nth(end), nth(gateway)})
			for n := start; n <= end; n++ {
				if n != gateway {
					want = append(want, nth(n))
				}
			}
		}
		if err := completeAll([]RangeSet{set}); err != nil {
			t.Fatal(err)
		}
		last := nth(rapid.IntRange(0, 255).Draw(t, "last"))
		got := slices.Collect(set.after(last))
		if i := slices.Index(want, last); i >= 0 {
			want = slices.Concat(want[i+1:], want[:i+1])
		} else if set.contains(last) {
			// After a gateway, only the starting point differs.
			slices.SortFunc(got, netip.Addr.Compare)
			slices.SortFunc(want, netip.Addr.Compare)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("after %s in %s: got %s, want %s", last, set, got, want)
		}
	})
}

func TestRanges(t *testing.T) {
	for text, want := range map[string]string{
		`[[{"subnet": "10.0.0.0/24"}]]`:                                  "10.0.0.1-10.0.0.254",
		`[[{"subnet": "10.0.0.0/21", "rangeStart": "::ffff:10.0.1.0"}]]`: "10.0.1.0-10.0.7.254",
		`[[{"subnet": "FD00::/120"}]]`:                                   "fd00::1-fd00::ff",
		`[[]]`:                                                           "is empty",
		`[[{}]]`:                                                         `"subnet" is missing`,
		`[[{"subnet": "10.0.0.0/31"}]]`:                                  "too small",
		`[[{"subnet": "10.0.0.0/24", "rangeEnd": "10.0.1.1"}]]`:                           "rangeEnd 10.0.1.1 is outside",
		`[[{"subnet": "10.0.0.0/24", "rangeStart": "fd00::1"}]]`:                          "rangeStart fd00::1 is outside",
		`[[{"subnet": "10.0.0.0/24", "gateway": "fd00::1"}]]`:                             "different families",
		`[[{"subnet": "10.0.0.0/24"}, {"subnet": "fd00::/64"}]]`:                          "give each its own list",
		`[[{"subnet": "10.0.1.0/24"}], [{"subnet": "10.0.0.0/16"}]]`:                      "overlaps",
		`[[{"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.9", "rangeEnd": "10.0.0.8"}]]`: "comes before",
	} {
		var sets []RangeSet
		if err := json.Unmarshal([]byte(text), &sets); err != nil {
			t.Fatal(err)
		}
		var got string
		if err := completeAll(sets); err != nil {
			got = err.Error()
		} else {
			got = sets[0].String()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}
