package etcd

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"twill/subnet"
)

func TestBadAllocationNamesKeyAndCure(t *testing.T) {
	const v4 = `{"Network":"10.5.0.0/16",`
	for text, want := range map[string]string{
		`{}`:                           "Network: missing",
		`{"Network":"10.5.0.0/29"}`:    "Network: 10.5.0.0/29 is too small to split among nodes; use a /28 or wider",
		v4 + `"SubnetLen":17}`:         "SubnetLen: 10.5.0.0/16 does not hold four subnets of length 17; use 18 to 30",
		v4 + `"SubnetMin":"10.6.0.0"}`: "SubnetMin: 10.6.0.0 is outside",
		v4 + `"SubnetMax":"10.5.9.7"}`: "SubnetMax: 10.5.9.7 is not the first address of a /24; use 10.5.9.0",
		v4 + `"SubnetMin":"10.5.9.0","SubnetMax":"10.5.8.0"}`:                  "SubnetMax: no subnet lies between",
		v4 + `"EnableIPv6":true,"IPv6Network":"fd00::/48","IPv6SubnetLen":49}`: "IPv6SubnetLen: fd00::/48 does not hold",
	} {
		if err := parseNetwork("/n/config", []byte(text)).err; err == nil || !strings.Contains(err.Error(), "etcd key /n/config: "+want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestDefaultSubnetsAreFlannels(t *testing.T) {
	for text, want := range map[string]string{
		`{"Network":"10.5.0.0/22"}`:                                               "10.5.1.0/24,10.5.2.0/24,10.5.3.0/24",
		`{"Network":"10.5.0.0/24"}`:                                               "10.5.0.64/26,10.5.0.128/26,10.5.0.192/26",
		`{"Network":"255.255.255.240/28"}`:                                        "255.255.255.244/30,255.255.255.248/30,255.255.255.252/30",
		`{"Network":["10.9.0.0/22","10.5.0.0/22"]}`:                               "10.5.1.0/24,10.5.2.0/24,10.5.3.0/24,10.9.1.0/24,10.9.2.0/24,10.9.3.0/24",
		`{"Network":"10.5.0.0/16","SubnetMin":"10.5.0.0","SubnetMax":"10.5.1.0"}`: "10.5.0.0/24,10.5.1.0/24",
		`{"EnableIPv4":false,"EnableIPv6":true,"IPv6Network":"fd00::/62"}`:        "fd00:0:0:1::/64,fd00:0:0:2::/64,fd00:0:0:3::/64",
	} {
		n := parseNetwork("config", []byte(text))
		if n.err != nil {
			t.Fatal(n.err)
		}
		if got := subnet.Networks(n.pools[0].free(nil)).String(); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

func TestPickStepsOverAWideReservation(t *testing.T) {
	n := parseNetwork("config", []byte(`{"EnableIPv4":false,"EnableIPv6":true,"IPv6Network":"fd00::/16","IPv6SubnetLen":112}`))
	wide := netip.MustParsePrefix("fd00::/17")
	if got, err := n.pools[0].pick(netip.Prefix{}, []netip.Prefix{wide}); err != nil || got.Overlaps(wide) {
		t.Errorf("got %s, %v", got, err)
	}
}

// The sweep must agree with trying every subnet against every lease.
func TestPickFindsAFreeSubnetIfThereIsOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		low := rapid.IntRange(0, 15).Draw(t, "low")
		high := rapid.IntRange(low, 15).Draw(t, "high")
		n := parseNetwork("config", fmt.Appendf(nil, `{"Network":"10.5.0.0/20","SubnetMin":"10.5.%d.0","SubnetMax":"10.5.%d.0"}`, low, high))
		anySubnet := rapid.Custom(func(t *rapid.T) netip.Prefix {
			addr := netip.AddrFrom4([4]byte{10, 5, rapid.ByteRange(0, 17).Draw(t, "c"), rapid.Byte().Draw(t, "d")})
			return netip.PrefixFrom(addr, rapid.IntRange(21, 26).Draw(t, "bits")).Masked()
		})
		taken, wanted := rapid.SliceOfN(anySubnet, 0, 8).Draw(t, "taken"), anySubnet.Draw(t, "wanted")

		var free []netip.Prefix
		for i := low; i <= high; i++ {
			if s := netip.MustParsePrefix(fmt.Sprintf("10.5.%d.0/24", i)); !slices.ContainsFunc(taken, s.Overlaps) {
				free = append(free, s)
			}
		}
		if slices.Contains(free, wanted) {
			free = []netip.Prefix{wanted}
		}
		if got, err := n.pools[0].pick(wanted, taken); (err != nil) != (free == nil) || err == nil && !slices.Contains(free, got) {
			t.Fatalf("got %s, %v; want one of %v", got, err, free)
		}
	})
}

func TestRenewalComesBeforeTheMargin(t *testing.T) {
	for _, test := range [][3]time.Duration{
		{leaseTime, time.Hour, time.Hour},
		{leaseTime, 1439 * time.Minute, time.Minute},
		{time.Minute, time.Hour, 20 * time.Second},
	} {
		if got := renewAfter(test[0], test[1]); got != test[2] {
			t.Errorf("a lease of %s with a margin of %s is renewed after %s, want %s", test[0], test[1], got, test[2])
		}
	}
}

func TestBoundsAreJudgedOnlyInFamiliesInUse(t *testing.T) {
	for keys, want := range map[string]string{
		`"SubnetLen": 31`: "etcd key k: SubnetLen: 31 is out of range; use 1 to 30", `"IPv6SubnetLen": 200`: "<nil>",
		`"SubnetMin": "10.0.0.0/24"`: "etcd key k: SubnetMin: ", `"IPv6SubnetMin": "none"`: "<nil>",
	} {
		if got := fmt.Sprint(parseNetwork("k", []byte(`{"Network": "10.0.0.0/8", `+keys+`}`)).err); !strings.HasPrefix(got, want) {
			t.Errorf("%s: got %q, want %q", keys, got, want)
		}
	}
}
