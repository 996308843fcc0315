// Package bgp_test runs the bgp backend against real BIRD and FRR.
package bgp_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
	"twill/internal/status"
	"twill/subnet"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for BGP's timers, so more fit than there are cores.
	if err := flag.Set("test.parallel", "5"); err != nil {
		log.Fatal(err)
	}
	lab.Main(m)
}

const (
	nodeASN      = 64512
	otherRackASN = 4200000001
	routerASN    = 65000

	annotation   = "flannel.alpha.coreos.com/bgp"
	passwordFile = "/etc/twill/bgp/password"
	password     = "open-sesame-179"
	// gateway is Cluster.Outside on the first segment.
	gateway = "192.168.50.1"
)

// peering returns the keys that give a node its AS number and its routers.
func peering(own, theirs uint32, routers ...netip.Addr) string {
	peers := make([]string, len(routers))
	for i, address := range routers {
		peers[i] = fmt.Sprintf(`{"Address": "%s", "ASN": %d}`, address, theirs)
	}
	return fmt.Sprintf(`"ASN": %d, "Peers": [%s]`, own, strings.Join(peers, ", "))
}

func annotate(node *lab.Node, value string) {
	quoted, _ := json.Marshal(value)
	node.Patch(`{"metadata": {"annotations": {%q: %s}}}`, annotation, quoted)
}

func startAgents(nodes ...*lab.Node) {
	for _, node := range nodes {
		node.Agent.Launch()
	}
	for _, node := range nodes {
		node.Agent.WaitReady()
	}
}

// routesVia returns the host's routes that pass a test, as "10.244.1.0/24 via 192.168.50.11".
func routesVia(t *testing.T, host *lab.Host, keep func(netlink.Route) bool) []string {
	t.Helper()
	var texts []string
	lab.Eventually(t, func() error { // A change interrupts the listing.
		routes, err := host.Netlink().RouteList(nil, netlink.FAMILY_ALL)
		texts = nil
		for _, route := range routes {
			if route.Gw != nil && keep(route) {
				texts = append(texts, fmt.Sprint(route.Dst, " via ", route.Gw))
			}
		}
		return err
	})
	slices.Sort(texts)
	return texts
}

func learned(route netlink.Route) bool {
	return route.Protocol == kernel.RouteProtocol && route.Priority == 2048
}

func direct(route netlink.Route) bool {
	return route.Protocol == kernel.RouteProtocol && !learned(route)
}

func fromDaemon(route netlink.Route) bool {
	return route.Protocol.String() == "bird" || route.Protocol.String() == "bgp"
}

// waitRoutes waits until a host's routes of one kind are exactly these.
func waitRoutes(t *testing.T, host *lab.Host, kind func(netlink.Route) bool, want ...string) {
	t.Helper()
	want = slices.Sorted(slices.Values(want))
	lab.Eventually(t, func() error {
		if got := routesVia(t, host, kind); !slices.Equal(got, want) {
			return fmt.Errorf("%s has the routes %q, want %q", host, got, want)
		}
		return nil
	})
}

// routesTo returns the routes that lead straight to some nodes' pods.
func routesTo(nodes ...*lab.Node) []string {
	var routes []string
	for _, node := range nodes {
		routes = append(routes, routesThrough(node.IP, node.PodCIDRs...)...)
	}
	return routes
}

func routesThrough(hop func(lab.Family) netip.Addr, prefixes ...netip.Prefix) []string {
	routes := make([]string, len(prefixes))
	for i, prefix := range prefixes {
		routes[i] = fmt.Sprint(prefix, " via ", hop(subnet.FamilyOf(prefix.Addr())))
	}
	return routes
}

func statusOf(t *testing.T, node *lab.Node) status.Status {
	t.Helper()
	var s status.Status
	text, err := node.Twill("status", "--json")
	if err == nil {
		err = json.Unmarshal([]byte(text), &s)
	}
	if err != nil {
		t.Fatalf("twill status: %v\n%s", err, text)
	}
	return s
}

// waitText waits until what read returns holds every one of some texts.
func waitText(t *testing.T, read func() (string, error), texts ...string) {
	t.Helper()
	lab.Eventually(t, func() error {
		got, _ := read() // A command or a page that reports a fault also fails.
		for _, text := range texts {
			if !strings.Contains(got, text) {
				return fmt.Errorf("%q is not in:\n%s", text, got)
			}
		}
		return nil
	})
}

func command(node *lab.Node, args ...string) func() (string, error) {
	return func() (string, error) { return node.Twill(args...) }
}

func page(node *lab.Node, path string) func() (string, error) {
	return func() (string, error) { return node.Get(lab.HealthURL + path) }
}

// losingNothing runs a disturbance while packets flow from some hosts to a pod.
func losingNothing(t *testing.T, to *lab.Pod, from []*lab.Host, disturb func()) {
	t.Helper()
	var streams []*lab.Stream
	for _, host := range from {
		for _, ip := range to.IPs {
			streams = append(streams, host.Stream(netip.AddrPortFrom(ip, lab.EchoPort)))
		}
	}
	disturb()
	for _, stream := range streams {
		stream.WaitFlowing()
		if loss := stream.Stop(); loss.Lost > 0 {
			t.Errorf("lost %d of %d packets, in an outage of %s", loss.Lost, loss.Sent, loss.Outage)
		}
	}
}
