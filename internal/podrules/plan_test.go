package podrules

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"twill/internal/cnistate"
	"twill/internal/linux/nft"
)

var usual = settings{marks: 1 << DefaultMarkBit}

var entryGenerator = rapid.Custom(func(t *rapid.T) cnistate.RuleEntry {
	pod := netip.MustParsePrefix(rapid.SampledFrom([]string{"10.0.0.2/24", "10.0.0.3/24", "10.0.1.2/24", "fd00::2/64"}).Draw(t, "pod"))
	var e cnistate.RuleEntry
	for _, number := range rapid.SliceOfNDistinct(rapid.Uint16Range(80, 83), 0, 3, rapid.ID).Draw(t, "ports") {
		host := netip.PrefixFrom(pod.Addr(), rapid.SampledFrom([]int{0, 8}).Draw(t, "host")).Masked().Addr()
		e.Ports = append(e.Ports, cnistate.HostPort{
			Protocol: unix.IPPROTO_TCP, Host: netip.AddrPortFrom(host, number), Pod: netip.AddrPortFrom(pod.Addr(), 80), Masqueraded: []netip.Prefix{pod.Masked()},
		})
	}
	if rapid.Bool().Draw(t, "ipMasq") {
		e.Masquerade = []netip.Prefix{pod}
	}
	return e
})

// ADD writes just the newest entry's share, so that must be what a replay of all would write.
func TestNewestEntryIsPlannedAsIfAlone(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		entries := rapid.SliceOfN(entryGenerator, 1, 6).Draw(t, "entries")
		all, newest := plan(entries, usual)[0], plan(entries[len(entries)-1:], usual)[0]
		for name, chain := range newest.Chains {
			if !all.Chains[name].Equal(chain) {
				t.Fatalf("chain %s differs in\n%s", name, all)
			}
		}
		for name, set := range newest.Sets {
			for _, element := range set.Elements {
				if !slices.Contains(all.Sets[name].Elements, element) {
					t.Fatalf("%s lacks an element in\n%s", name, all)
				}
			}
		}
		for name, set := range all.Sets {
			keys := map[nft.Element]bool{}
			for _, element := range set.Elements {
				keys[element.To(nft.Drop)] = true
			}
			if len(keys) != len(set.Elements) {
				t.Fatalf("%s has a key twice in\n%s", name, all)
			}
		}
	})
}

func TestPodsOfOneSubnetShareAMasqueradingChain(t *testing.T) {
	exempt := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16"), netip.MustParsePrefix("fd00::/48")}
	text := plan([]cnistate.RuleEntry{
		{Masquerade: []netip.Prefix{netip.MustParsePrefix("10.0.1.2/24")}, Exempt: exempt},
		{Masquerade: []netip.Prefix{netip.MustParsePrefix("10.0.1.3/24")}, Exempt: exempt},
	}, usual)[0].String()
	const rule = "ip daddr != 10.0.1.0/24 ip daddr != 224.0.0.0/4 ip daddr != 10.0.0.0/16 masquerade"
	if strings.Count(text, rule) != 1 || strings.Count(text, "goto nat_") != 4 {
		t.Errorf("want two elements a pod and one %q in\n%s", rule, text)
	}
}
