package bgp_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/backend/bgp"
	"twill/internal/lab"
)

// The router is iBGP with a high local preference, so its offer of the node's
// own subnet would beat the node's, and end the announcement to the witness.
func TestOnlyPodPrefixesComeInAndOnlyItsOwnGoOut(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack, Backend: "bgp"})
	witness := c.Underlay.AddHost("witness")
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	annotate(node, fmt.Sprintf(`{"ASN": %d, "Peers": [{"Address": %q, "ASN": %[1]d}, {"Address": "%[3]s", "ASN": %d}]}`,
		nodeASN, gateway, witness.IP(lab.IPv4), routerASN))

	inside := []netip.Prefix{c.Network(lab.IPv4), c.Network(lab.IPv6), c.Subnet(lab.IPv4, 200), c.Subnet(lab.IPv6, 200)}
	offered := slices.Concat(inside, node.PodCIDRs)
	for _, own := range node.PodCIDRs {
		offered = append(offered, netip.PrefixFrom(own.Addr(), own.Bits()+1))
	}
	for _, text := range []string{"0.0.0.0/0", "::/0", "10.244.0.0/15", "fd00:244::/47", "203.0.113.0/24", "2001:db8::/32", "192.168.50.128/25"} {
		offered = append(offered, netip.MustParsePrefix(text))
	}
	neighbors := []neighbor{{node.IP(lab.IPv4), nodeASN}}
	bird(t, c.Outside, routerConfig{asn: nodeASN, neighbors: neighbors, originate: offered})
	bird(t, witness, routerConfig{asn: routerASN, neighbors: neighbors})
	node.Agent.Start()

	waitRoutes(t, node.Host, learned, routesThrough(c.Underlay.Gateway, inside...)...)
	waitRoutes(t, witness, fromDaemon, routesTo(node)...)
	lab.Reach(t, witness, node.AddPod())
	waitRoutes(t, witness, fromDaemon, routesTo(node)...)
}

func TestAnAnnotationMovesARunningNode(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Backend: `{"Type": "bgp", ` + peering(nodeASN, routerASN, netip.MustParseAddr(gateway)) + "}"})
	second, third := c.Underlay.AddHost("second"), c.Underlay.AddHost("third")
	node := c.AddNode(lab.NodeOptions{Stopped: true, Annotations: map[string]string{annotation: "rack 7"}})
	taught := c.Subnet(lab.IPv4, 200)
	bird(t, c.Outside, routerConfig{asn: routerASN, neighbors: []neighbor{{node.IP(lab.IPv4), nodeASN}}, originate: []netip.Prefix{taught}})
	moved := routerConfig{asn: routerASN, neighbors: []neighbor{{node.IP(lab.IPv4), otherRackASN}}}
	bird(t, second, moved)
	bird(t, third, moved)

	node.Agent.Launch()
	waitText(t, page(node, "/readyz"), `"bgp" annotation`)
	node.Patch(`{"metadata": {"annotations": {%q: null}}}`, annotation)
	node.Agent.WaitReady()
	pod := node.AddPod()
	waitRoutes(t, node.Host, learned, routesThrough(c.Underlay.Gateway, taught)...)

	losingNothing(t, pod, []*lab.Host{c.Outside}, func() {
		annotate(node, `{"Peers": [{"Address": "nowhere", "ASN": 1}]}`)
		waitText(t, page(node, "/readyz"), "Peers[0].Address")
		if sessions := bgp.Sessions.Of(statusOf(t, node)); len(sessions) != 1 || !sessions[0].Up {
			t.Errorf("a bad annotation left the sessions %+v", sessions)
		}
	})

	// The first router is told at once: it would keep a restarting node's routes for two minutes.
	annotate(node, "{"+peering(otherRackASN, routerASN, second.IP(lab.IPv4))+"}")
	waitRoutes(t, c.Outside, fromDaemon)
	waitRoutes(t, node.Host, learned)
	lab.Reach(t, second, pod)

	losingNothing(t, pod, []*lab.Host{second}, func() {
		annotate(node, "{"+peering(otherRackASN, routerASN, second.IP(lab.IPv4), third.IP(lab.IPv4))+"}")
		waitRoutes(t, third, fromDaemon, routesTo(node)...)
		waitText(t, page(node, "/metrics"), fmt.Sprintf("twill_bgp_session_up{router=\"%s\"} 1", second.IP(lab.IPv4)))
	})

	// An agent that starts without the API server goes back to the annotation's routers.
	c.API.Cut()
	losingNothing(t, pod, []*lab.Host{second}, func() {
		node.Agent.Stop()
		node.Agent.Launch()
		waitText(t, page(node, "/metrics"), fmt.Sprintf("twill_bgp_session_up{router=\"%s\"} 1", second.IP(lab.IPv4)))
	})
}

// The nodes have only IPv6, and their router's address is on another link.
func TestANodeThatIsGoneIsWithdrawn(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.IPv6Only, Backend: fmt.Sprintf(`{"Type": "bgp", %s, "HoldTime": 6, "RestartTime": 4}`,
		peering(nodeASN, routerASN, netip.MustParseAddr("fd00:51::1")))})
	c.AddSegment()
	nodes := c.AddNodes(4, lab.NodeOptions{Stopped: true})
	config := routerConfig{asn: routerASN, multihop: true}
	for _, node := range nodes {
		config.neighbors = append(config.neighbors, neighbor{node.IP(lab.IPv6), nodeASN})
	}
	bird(t, c.Outside, config)
	startAgents(nodes...)
	waitRoutes(t, c.Outside, fromDaemon, routesTo(nodes...)...)

	silent, agentless, deleted, survivor := nodes[0], nodes[1], nodes[2], nodes[3]
	silent.Sh("ip link set eth0 down")
	silent.Agent.Kill()
	agentless.Agent.Kill()
	deleted.Unregister()
	waitRoutes(t, c.Outside, fromDaemon, routesTo(survivor)...)
	lab.Reach(t, c.Outside, survivor.AddPod())
}

func TestAWrongPasswordIsSurvivedAndCorrected(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Flags: []string{"-v=10"}, Backend: fmt.Sprintf(`{"Type": "bgp", %s, "PasswordFile": %q, "RestartTime": 2}`,
		peering(nodeASN, routerASN, netip.MustParseAddr(gateway)), passwordFile)})
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	bird(t, c.Outside, routerConfig{asn: routerASN, password: password, neighbors: []neighbor{{node.IP(lab.IPv4), nodeASN}}})
	node.Sh("ip route add 10.244.0.0/17 via %s proto 116 metric 2048", gateway) // An earlier agent's.
	node.Agent.Launch()
	waitText(t, page(node, "/readyz"), "Backend.PasswordFile")

	node.WriteFile(passwordFile, "wrong-"+password)
	lab.Eventually(t, func() error {
		if counter := c.Outside.Run("nstat", "-azs", "TcpExtTCPMD5Failure"); strings.Contains(counter, " 0 ") {
			return fmt.Errorf("the router has refused no signature: %s", counter)
		}
		return nil
	})
	node.Agent.WaitReady() // The wait for End-of-RIB has an end.
	node.Agent.WaitLog("no BGP session yet")
	waitRoutes(t, node.Host, learned)
	waitText(t, command(node, "doctor"), "the session with "+gateway)

	node.WriteFile(passwordFile, "\uFEFF"+password+"\r\n")
	lab.Reach(t, c.Outside, node.AddPod())
	if strings.Contains(node.Agent.FullLog(), password) {
		t.Error("the password is in the log")
	}
}

func TestASilentRouterYieldsToALiveOne(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Backend: `{"Type": "bgp", "HoldTime": 4}`})
	first, second := c.Underlay.AddHost("first"), c.Underlay.AddHost("second")
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	// Over iBGP the first router's local preference wins, whichever route is older.
	annotate(node, fmt.Sprintf(`{"ASN": %d, "Peers": [{"Address": "%s", "ASN": %[1]d}, {"Address": "%[3]s", "ASN": %d}]}`,
		nodeASN, first.IP(lab.IPv4), second.IP(lab.IPv4), routerASN))
	shared, sole := c.Subnet(lab.IPv4, 200), c.Subnet(lab.IPv4, 201)
	neighbors := []neighbor{{node.IP(lab.IPv4), nodeASN}}
	preferred := bird(t, first, routerConfig{asn: nodeASN, neighbors: neighbors, originate: []netip.Prefix{shared, sole}, restarts: true})
	bird(t, second, routerConfig{asn: routerASN, neighbors: neighbors, originate: []netip.Prefix{shared}})
	node.Agent.Start()
	waitRoutes(t, node.Host, learned, routesThrough(first.IP, shared, sole)...)

	// It may only be restarting, so the route that no other router has stays.
	preferred.daemon.Signal(unix.SIGSTOP)
	waitRoutes(t, node.Host, learned, slices.Concat(routesThrough(second.IP, shared), routesThrough(first.IP, sole))...)
	preferred.daemon.Signal(unix.SIGCONT)
	waitRoutes(t, node.Host, learned, routesThrough(first.IP, shared, sole)...)
}
