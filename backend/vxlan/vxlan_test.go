package vxlan_test

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"twill/backend"
	"twill/backend/vxlan"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

var node = model.Node{
	Networks: subnet.Networks{netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00::/56")},
	Subnets:  [2]netip.Prefix{netip.MustParsePrefix("10.244.1.0/24"), netip.MustParsePrefix("fd00:0:0:1::/64")},
	Underlay: [2]model.Underlay{
		{Interface: "eth0", MTU: 1500, Address: netip.MustParseAddr("192.0.2.1")},
		{Interface: "eth0", MTU: 1500, Address: netip.MustParseAddr("2001:db8::1")},
	},
	Segments: model.Segments{{Range: netip.MustParsePrefix("192.0.2.0/24"), Interface: "eth0"}},
}

func configured(t *testing.T, options string) backend.Backend {
	t.Helper()
	keys := subnet.ReadKeys("Backend", []byte(options))
	made := vxlan.New(keys)
	if keys.Err() != nil || len(keys.Warnings()) > 0 {
		t.Fatal(keys.Err(), keys.Warnings())
	}
	return made
}

func TestOverheadIs50BytesOverIPv4And70OverIPv6(t *testing.T) {
	for options, want := range map[string]string{`{"MacPrefix": "0E-2A"}`: "1450 1430 1430", `{"MTU": 1400}`: "1350 1330 1330", `{"MTU": 9000}`: "1450 1430 1430"} {
		plan, err := configured(t, options).PlanNode(node, backend.Found{Host: &kernel.Host{}})
		if err != nil || fmt.Sprint(plan.Devices[0].MTU, plan.Devices[1].MTU, plan.MTU) != want {
			t.Errorf("%s: got %+v, %v, want MTUs %s", options, plan, err, want)
		}
	}
	if _, err := configured(t, `{"MTU": 1300}`).PlanNode(node, backend.Found{Host: &kernel.Host{}}); err == nil {
		t.Error("an MTU too small for IPv6 was accepted")
	}
}

func TestTheNodeKeepsWhatItsPeersKnow(t *testing.T) {
	const published = `{"VNI":1,"VtepMAC":"02:00:00:00:00:01"}`
	host := &kernel.Host{Interfaces: []kernel.Interface{{Name: "flannel.1", Link: &netlink.Vxlan{
		Port: 8472, LinkAttrs: netlink.LinkAttrs{HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 2}},
	}}}}
	for _, c := range []struct {
		options, lease, want string
	}{
		{`{}`, published, published},
		{`{}`, "", `{"VNI":1,"VtepMAC":"02:00:00:00:00:02"}`},
	} {
		found := backend.Found{Host: host, Lease: subnet.Lease{Endpoints: [2]subnet.Endpoint{{Data: c.lease}}}}
		plan, err := configured(t, c.options).PlanNode(node, found)
		if got := fmt.Sprint(plan.Data[subnet.IPv4], err); !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestDirectRoutingSkipsTheTunnelOnlyOnTheLink(t *testing.T) {
	for address, want := range map[string]string{
		"192.0.2.2":    "{[] [] [10.244.2.0/24 via 192.0.2.2 dev eth0]}",
		"198.51.100.2": "{[10.244.2.0 dev flannel.1 lladdr 02:00:00:00:00:02] [02:00:00:00:00:02 dev flannel.1 dst 198.51.100.2] [10.244.2.0/24 via 10.244.2.0 dev flannel.1 onlink]}",
	} {
		peer := subnet.Lease{Endpoints: [2]subnet.Endpoint{{
			Subnet: netip.MustParsePrefix("10.244.2.0/24"), PublicIP: netip.MustParseAddr(address), Data: `{"VtepMAC":"02:00:00:00:00:02"}`,
		}}}
		plan, err := configured(t, `{"DirectRouting": true}`).PlanPeer(node, peer, subnet.IPv4)
		if got := fmt.Sprint(plan.Entries); err != nil || got != want {
			t.Errorf("a peer at %s: got %s, %v", address, got, err)
		}
	}
}
