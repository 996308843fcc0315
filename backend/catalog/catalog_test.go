package catalog

import (
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"twill/backend"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/lab/sandbox"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// WireGuard looks for a key to inherit, which must not be this machine's.
func TestMain(m *testing.M) { sandbox.Main(m) }

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

func build(t *testing.T, object string) (backend.Backend, []string, error) {
	t.Helper()
	config, err := subnet.ParseConfig("net-conf.json", []byte(`{"Backend":`+object+`}`))
	if err != nil {
		t.Fatal(err)
	}
	made, warnings, err := New(config)
	if stateful, ok := made.(backend.Stateful); ok {
		log := slog.New(slog.DiscardHandler)
		_, err = stateful.Start(subsystem.Env{
			Paths: subsystem.Paths{StateDir: t.TempDir()}, Log: log, Journal: journal.New(log), Jobs: job.NewRunner(t.Context(), func() {}),
		})
	}
	return made, warnings, err
}

func mustBuild(t *testing.T, object string) backend.Backend {
	t.Helper()
	made, warnings, err := build(t, object)
	if err != nil || len(warnings) > 0 {
		t.Fatalf("%s: error %v, warnings %q", object, err, warnings)
	}
	return made
}

func ipv4Node() model.Node {
	return model.Node{
		Networks: subnet.Networks{prefix("10.244.0.0/16")},
		Subnets:  [2]netip.Prefix{prefix("10.244.1.0/24")},
		Underlay: [2]model.Underlay{{Interface: "eth0", MTU: 1500, Address: addr("192.0.2.1"), Public: addr("192.0.2.1")}},
		Segments: model.Segments{{Range: prefix("192.0.2.0/24"), Interface: "eth0"}},
	}
}

func peerAt(address, data string) subnet.Lease {
	return subnet.Lease{Name: "peer", Endpoints: [2]subnet.Endpoint{{Subnet: prefix("10.244.2.0/24"), PublicIP: addr(address), Data: data}}}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want one with %q", err, want)
	}
}

func TestBadConfigurationNamesItsCure(t *testing.T) {
	for object, want := range map[string]string{
		`{"Type":"ipsec","PSK":"hunter2"}`:                      "Backend.PSK: it has 7 characters, and needs at least 96",
		`{"Type":"Tencent-VPC"}`:                                `no backend "tencent-vpc"; the nearest is "alloc"`,
		`{"Type":"win-overlay"}`:                                `only on Linux; the nearest is "vxlan"`,
		`{"Type":"l2bridge"}`:                                   `only on Linux; the nearest is "host-gw"`,
		`{"Type":"hostgw"}`:                                     `the nearest is "host-gw"`,
		`{"Type":"udp","Port":70000}`:                           "Backend.Port: 70000 is out of range",
		`{"Type":"ipip","DirectRouting":"yes"}`:                 "Backend.DirectRouting: want true or false",
		`{"Type":"wireguard","Mode":"both"}`:                    "use separate, auto, ipv4 or ipv6",
		`{"Type":"wireguard","PSK":"hunter2"}`:                  "Backend.PSK: not a WireGuard key",
		`{"Type":"wireguard","PersistentKeepaliveInterval":-1}`: "-1 is out of range",
		`{"Type":"extension","SubnetAddCommand":["hunter2"]}`:   "Backend.SubnetAddCommand: want text",
	} {
		_, _, err := build(t, object)
		wantError(t, err, want)
		if strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("the error holds a secret: %v", err)
		}
	}
}

func TestFlannelsOptionsAreKnownAndSetTheMTU(t *testing.T) {
	for object, want := range map[string]int{
		`{"Type":"host-gw"}`:                   1500,
		`{"Type":"alloc"}`:                     1500,
		`{"Type":"ipip","directrouting":true}`: 1480,
		`{"Type":"gre","DirectRouting":true}`:  1476,
		`{"Type":"udp","Port":7890}`:           1472,
		`{"Type":"wireguard"}`:                 1420,
		`{"Type":"wireguard","PSK":"","ListenPort":1,"ListenPortV6":2,"MTU":1400,"Mode":"Auto","PersistentKeepaliveInterval":25}`: 1320,
		`{"Type":"extension","PreStartupCommand":"","PostStartupCommand":"a","SubnetAddCommand":"b","SubnetRemoveCommand":"c"}`:   1500,
	} {
		plan, err := mustBuild(t, object).PlanNode(ipv4Node(), backend.Found{Host: &kernel.Host{}})
		if err != nil || plan.MTU != want {
			t.Errorf("%s: MTU %d, error %v; want %d", object, plan.MTU, err, want)
		}
	}
}

func TestNodesThatABackendCannotServeAreRefused(t *testing.T) {
	behindNAT, dualStack, ipv6Only := ipv4Node(), ipv4Node(), ipv4Node()
	behindNAT.Underlay[subnet.IPv4].Public = addr("203.0.113.1")
	dualStack.Networks = append(dualStack.Networks, prefix("fd00::/56"))
	ipv6Only.Underlay = [2]model.Underlay{subnet.IPv6: {MTU: 1500, Address: addr("2001:db8::1")}}
	for _, c := range []struct {
		object string
		node   model.Node
		want   string
	}{
		{`{"Type":"host-gw"}`, behindNAT, "cannot cross NAT"},
		{`{"Type":"ipip"}`, dualStack, "carries only IPv4"},
		{`{"Type":"gre"}`, ipv6Only, "runs over IPv4"},
		{`{"Type":"wireguard","Mode":"ipv6"}`, ipv4Node(), "needs an IPv6 address"},
	} {
		_, err := mustBuild(t, c.object).PlanNode(c.node, backend.Found{Host: &kernel.Host{}})
		wantError(t, err, c.want)
	}
}

func TestRoutesToPeersOnAndOffTheLink(t *testing.T) {
	const near, far = "192.0.2.2", "198.51.100.2"
	const direct = "[10.244.2.0/24 via 192.0.2.2 dev eth0]"
	for _, c := range []struct{ object, peer, want string }{
		{`{"Type":"host-gw"}`, near, direct},
		{`{"Type":"ipip"}`, near, "[10.244.2.0/24 via 192.0.2.2 dev flannel.ipip onlink]"},
		{`{"Type":"ipip","DirectRouting":true}`, near, direct},
		{`{"Type":"ipip","DirectRouting":true}`, far, "[10.244.2.0/24 via 198.51.100.2 dev flannel.ipip onlink]"},
		{`{"Type":"gre","DirectRouting":true}`, near, direct},
		{`{"Type":"gre","DirectRouting":true}`, far, "[10.244.2.0/24 via 10.244.2.0 dev flannel.gre onlink]"},
	} {
		plan, err := mustBuild(t, c.object).PlanPeer(ipv4Node(), peerAt(c.peer, "null"), subnet.IPv4)
		if diff := cmp.Diff(c.want, fmt.Sprint(plan.Routes)); err != nil || diff != "" {
			t.Errorf("%s to %s: error %v, routes (-want +got):\n%s", c.object, c.peer, err, diff)
		}
	}
	_, err := mustBuild(t, `{"Type":"host-gw"}`).PlanPeer(ipv4Node(), peerAt(far, "null"), subnet.IPv4)
	wantError(t, err, far+" is not on any of this node's links")
}

// Whatever a peer publishes, it gets a route to its own subnet at most, and
// its text stays one short line in the log.
func TestPeersDataIsOnlyData(t *testing.T) {
	var backends []backend.Backend
	for _, name := range Names() {
		required := map[string]string{"ipsec": `,"PSK":"` + strings.Repeat("k", 96) + `"`}[name]
		backends = append(backends, mustBuild(t, `{"Type":"`+name+`"`+required+`}`))
	}
	field := rapid.SampledFrom([]string{"PublicKey", "Port", "VtepMAC", "VNI"})
	object := rapid.Custom(func(t *rapid.T) string {
		return fmt.Sprintf(`{%q:%q,"Port":%d}`, field.Draw(t, "field"), rapid.String().Draw(t, "value"), rapid.Int().Draw(t, "port"))
	})
	rapid.Check(t, func(t *rapid.T) {
		peer := peerAt("192.0.2.2", rapid.OneOf(rapid.String(), object).Draw(t, "data"))
		for _, b := range backends {
			plan, err := b.PlanPeer(ipv4Node(), peer, subnet.IPv4)
			if err != nil && (len(err.Error()) > 1000 || strings.ContainsAny(err.Error(), "\r\n")) {
				t.Fatalf("%T: unfit for a log: %q", b, err)
			}
			for _, route := range plan.Routes {
				if route.Dst != peer.Endpoints[subnet.IPv4].Subnet {
					t.Fatalf("%T planned %s", b, route)
				}
			}
		}
	})
}
