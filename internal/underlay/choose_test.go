package underlay_test

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/underlay"
	"twill/subnet"
)

var addr = netip.MustParseAddr

func link(index int, name string, addresses ...string) kernel.Interface {
	l := kernel.Interface{Name: name, Index: index, MTU: 1500, Up: true}
	for _, address := range addresses {
		l.Addresses = append(l.Addresses, netip.MustParsePrefix(address))
	}
	return l
}

// vagrant is a machine whose default route leads through a NIC that its peers cannot reach.
var vagrant = &kernel.Host{
	Interfaces: []kernel.Interface{
		link(1, "lo", "198.51.100.1/32"),
		link(2, "nat0", "10.0.2.15/24"),
		link(3, "eth1", "192.0.2.99/32", "192.0.2.10/24", "192.0.2.11/24", "2001:db8::10/64"),
		link(4, "flannel.1", "10.244.1.0/32"),
		link(5, "bare0"),
		link(6, "vpn0", "fd00:e::2/64"),
	},
	Routes: []kernel.Route{{Dst: netip.MustParsePrefix("0.0.0.0/0"), Link: "nat0", Via: addr("10.0.2.2")}},
}

func route(dst netip.Addr) (string, netip.Addr, error) {
	switch {
	case netip.MustParsePrefix("192.0.2.0/24").Contains(dst):
		return "eth1", addr("192.0.2.10"), nil
	case dst.Is4():
		return "nat0", addr("10.0.2.15"), nil
	}
	return "", netip.Addr{}, errors.New("no route")
}

func TestChoose(t *testing.T) {
	peer, v4 := []netip.Addr{addr("192.0.2.20")}, func(text string) [2]netip.Addr { return [2]netip.Addr{addr(text)} }
	patterns := func(text string) []*regexp.Regexp { return []*regexp.Regexp{regexp.MustCompile(text)} }
	for name, c := range map[string]struct {
		flags underlay.Flags
		clues underlay.Clues
		want  string
	}{
		"with no clue, the default route":              {want: "nat0 10.0.2.15 10.0.2.15"},
		"InternalIP beats that":                        {clues: underlay.Clues{Internal: []netip.Addr{addr("192.0.2.11")}}, want: "eth1 192.0.2.11 192.0.2.11"},
		"but not on lo":                                {clues: underlay.Clues{Internal: []netip.Addr{addr("198.51.100.1")}}, want: "nat0 10.0.2.15 10.0.2.15"},
		"peers beat InternalIP":                        {clues: underlay.Clues{Peers: peer, Internal: []netip.Addr{addr("10.0.2.15")}}, want: "eth1 192.0.2.10 192.0.2.10"},
		"but on their link it beats the first address": {clues: underlay.Clues{Peers: peer, Internal: []netip.Addr{addr("192.0.2.11")}}, want: "eth1 192.0.2.11 192.0.2.11"},
		"the published address beats peers":            {clues: underlay.Clues{Peers: peer, Published: v4("10.0.2.15")}, want: "nat0 10.0.2.15 10.0.2.15"},
		"unless it is gone":                            {clues: underlay.Clues{Peers: peer, Published: v4("192.0.2.77")}, want: "eth1 192.0.2.10 192.0.2.10"},
		"a new address on the same link": {
			clues: underlay.Clues{Home: [2]model.Underlay{{Interface: "eth1", Address: addr("192.0.2.77")}}, Published: v4("10.0.2.15")},
			want:  "eth1 192.0.2.10 192.0.2.10",
		},
		"the first --iface that fits":           {flags: underlay.Flags{Interfaces: []string{"absent0", "bare0", "eth1", "nat0"}}, want: "eth1 192.0.2.10 192.0.2.10"},
		"--iface by address":                    {flags: underlay.Flags{Interfaces: []string{"192.0.2.11"}}, want: "eth1 192.0.2.11 192.0.2.11"},
		"--iface before --iface-regex":          {flags: underlay.Flags{Interfaces: []string{"nat0"}, Patterns: patterns("eth")}, want: "nat0 10.0.2.15 10.0.2.15"},
		"--iface-regex by name":                 {flags: underlay.Flags{Patterns: patterns("^eth")}, want: "eth1 192.0.2.10 192.0.2.10"},
		"--iface-regex by address":              {flags: underlay.Flags{Patterns: patterns(`\.11$`)}, want: "eth1 192.0.2.11 192.0.2.11"},
		"an unused family fits no pattern":      {flags: underlay.Flags{Patterns: patterns("eth*|en*")}, want: "eth1 192.0.2.10 192.0.2.10"},
		"nor an --iface":                        {flags: underlay.Flags{Interfaces: []string{"vpn0", "eth1"}}, want: "eth1 192.0.2.10 192.0.2.10"},
		"InternalIP on the link that can reach": {flags: underlay.Flags{CanReach: peer[0]}, clues: underlay.Clues{Internal: []netip.Addr{addr("192.0.2.11")}}, want: "eth1 192.0.2.11 192.0.2.11"},
		"--iface-can-reach":                     {flags: underlay.Flags{CanReach: peer[0]}, want: "eth1 192.0.2.10 192.0.2.10"},
		"a local --public-ip":                   {flags: underlay.Flags{Public: v4("192.0.2.11")}, want: "eth1 192.0.2.11 192.0.2.11"},
		"--public-ip behind NAT":                {flags: underlay.Flags{Public: v4("203.0.113.5")}, want: "nat0 10.0.2.15 203.0.113.5"},
		"node-public-ip overrides it": {
			flags: underlay.Flags{Public: v4("203.0.113.5")}, clues: underlay.Clues{Preferred: v4("192.0.2.11")}, want: "eth1 192.0.2.11 192.0.2.11",
		},
		"never the overlay":   {flags: underlay.Flags{Patterns: patterns("^10.244")}, want: `name one of ["lo 198.51.100.1" "nat0 10.0.2.15" "eth1 192.0.2.99" "vpn0 fd00:e::2"]`},
		"nothing leads there": {flags: underlay.Flags{CanReach: addr("2001:db8:1::1")}, want: "--iface-can-reach: no route"},
	} {
		c.clues.Networks = subnet.Networks{netip.MustParsePrefix("10.244.0.0/16")}
		choices, err := underlay.Choose(vagrant, route, c.flags, c.clues)
		got := fmt.Sprint(choices[0].Interface, " ", choices[0].Address, " ", choices[0].Public)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestAFamilyWithNoClueFollowsTheOther(t *testing.T) {
	choices, err := underlay.Choose(vagrant, route, underlay.Flags{}, underlay.Clues{Peers: []netip.Addr{addr("192.0.2.20")}})
	if err != nil || choices[1].Address != addr("2001:db8::10") {
		t.Errorf("got %+v, %v", choices, err)
	}
}
