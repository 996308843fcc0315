package bgp

import (
	"maps"
	"net/netip"
	"testing"
	"time"

	"pgregory.net/rapid"

	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

var testRouter = netip.MustParseAddr("192.0.2.1")

func testRIB() *rib {
	r := newRIB(setup{peering: peering{routers: []router{{testRouter, 65000}}}})
	r.deadline = time.Now().Add(time.Hour)
	return r
}

func TestWhichNextHopsAreUsable(t *testing.T) {
	for _, test := range []struct {
		prefix, nextHop string
		usable          bool
	}{
		{"10.244.2.0/24", "192.0.2.12", true},
		{"10.244.2.0/24", "2001:db8::1", true},
		{"10.244.2.0/24", "198.51.100.12", false},
		{"fd00:244:0:2::/64", "fe80::1", true},
		{"fd00:244:0:2::/64", "192.0.2.1", false},
	} {
		route, usable := offer{testRouter, netip.MustParseAddr(test.nextHop)}.route(netip.MustParsePrefix(test.prefix), model.Node{Segments: testLinks})
		if usable != test.usable || usable && route.Link != "eth0" {
			t.Errorf("%s via %s gives %v, %t", test.prefix, test.nextHop, route, usable)
		}
	}
}

func TestEveryCarriedFamilyMustEnd(t *testing.T) {
	table, r := newRouteTable(), testRIB()
	r.setState(testRouter, "established", true, [2]bool{true, true})
	for _, family := range subnet.Families {
		if !table.update(r, model.Node{Segments: testLinks}, false).Incomplete {
			t.Errorf("complete before End-of-RIB in %s", family)
		}
		r.endOfRIB(testRouter, family)
	}
	if table.update(r, model.Node{Segments: testLinks}, false).Incomplete || table.update(testRIB(), model.Node{Segments: testLinks}, false).Incomplete {
		t.Error("incomplete after End-of-RIB, or after a change of settings")
	}
}

// The routes are the latest offers, and an earlier speaker's until End-of-RIB.
func TestRoutesFollowOffersAcrossRestarts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		table, r := newRouteTable(), testRIB()
		held, want, fresh := map[netip.Prefix]kernel.Route{}, map[netip.Prefix]kernel.Route{}, map[netip.Prefix]bool{}
		drawPrefix := func(t *rapid.T) netip.Prefix {
			prefix := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 244, rapid.ByteMax(3).Draw(t, "subnet")}), 24)
			fresh[prefix] = true
			return prefix
		}
		t.Repeat(map[string]func(*rapid.T){
			"offer": func(t *rapid.T) {
				prefix, hop := drawPrefix(t), netip.AddrFrom4([4]byte{192, 0, 2, rapid.ByteRange(1, 2).Draw(t, "hop")})
				r.setBest(prefix, offer{testRouter, hop})
				want[prefix] = kernel.Route{Dst: prefix, Via: hop, Link: "eth0", Metric: learnedMetric}
			},
			"withdraw": func(t *rapid.T) {
				prefix := drawPrefix(t)
				r.setBest(prefix, offer{})
				delete(want, prefix)
			},
			"restart": func(*rapid.T) { r = testRIB(); clear(fresh) },
			"end": func(*rapid.T) {
				r.setState(testRouter, "established", true, [2]bool{true})
				r.endOfRIB(testRouter, subnet.IPv4)
				maps.DeleteFunc(want, func(prefix netip.Prefix, _ kernel.Route) bool { return !fresh[prefix] })
			},
			"": func(t *rapid.T) {
				learned := table.update(r, model.Node{Segments: testLinks}, rapid.Bool().Draw(t, "replanned"))
				for _, route := range learned.Withdrawn {
					delete(held, route.Dst)
				}
				for _, route := range learned.Added {
					held[route.Dst] = route
				}
				if !maps.Equal(held, want) {
					t.Fatalf("the routes are %v, want %v", held, want)
				}
			},
		})
	})
}

func TestNoRouteDivertsALink(t *testing.T) {
	for _, test := range []struct {
		network, prefix string
		taken           bool
	}{
		{"192.0.0.0/16", "192.0.2.128/25", false},
		{"192.0.0.0/16", "192.0.3.0/24", true},
		{"192.0.0.0/16", "192.0.0.0/16", true},
		{"192.0.2.128/25", "192.0.2.128/28", true}, // The pods have a range inside the link's.
	} {
		table, r := newRouteTable(), testRIB()
		r.setup.networks = subnet.Networks{netip.MustParsePrefix(test.network)}
		r.setBest(netip.MustParsePrefix(test.prefix), offer{testRouter, testRouter})
		if added := table.update(r, model.Node{Segments: testLinks}, false).Added; len(added) > 0 != test.taken {
			t.Errorf("%s in the pod network %s adds %v", test.prefix, test.network, added)
		}
	}
}

func TestTheFirstRoutersAreAwaitedHoweverLateTheyAreNamed(t *testing.T) {
	table, none := newRouteTable(), newRIB(setup{})
	none.deadline = time.Time{}
	if table.update(none, model.Node{Segments: testLinks}, false).Incomplete {
		t.Error("the wait for no router has no end")
	}
	if !table.update(testRIB(), model.Node{Segments: testLinks}, false).Incomplete {
		t.Error("an earlier agent's routes may go before any router has spoken")
	}
}
