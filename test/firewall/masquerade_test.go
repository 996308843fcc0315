package firewall_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"twill/internal/lab"
)

func TestMasquerading(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(2)
	local, remote := nodes[0].AddPod(), nodes[1].AddPod()
	visitor := c.Underlay.AddHost("visitor")
	routePods(visitor, nodes[0], c.Network(lab.IPv4), c.Network(lab.IPv6))

	lab.Mesh(t, local, nodes[0].AddPod(), remote)
	wantEgress(t, c, local)
	for _, family := range lab.DualStack {
		wantSource(t, local.Host, nodes[1].Echo(family), nodes[0].IP(family))
		wantSource(t, visitor, local.Echo(family), visitor.IP(family))
		wantSource(t, visitor, remote.Echo(family), nodes[0].Subnet(family).Masked().Addr())
	}

	routePods(c.Outside, nodes[0], nodes[0].PodCIDRs...)
	nodes[0].Sh("nft 'add table inet marks; add chain inet marks in { type filter hook prerouting priority 0; }; add rule inet marks in iifname cni0 meta mark set 0x4000'")
	for _, family := range lab.DualStack {
		wantSource(t, local.Host, c.Outside.Echo(family), local.IP(family))
	}
}

func TestMasqueradingByFamilyAndDestination(t *testing.T) {
	t.Parallel()
	// The exempt range holds the pod network too, as 10.0.0.0/8 often does.
	c := lab.New(t, lab.Options{Families: lab.DualStack, NetConf: `{"MasqueradeIPv6": false, "NoMasquerade": ["10.0.0.0/8", "192.168.50.200"]}`})
	nodes := c.AddNodes(2)
	pod, remote := nodes[0].AddPod(), nodes[1].AddPod()
	exempt := netip.MustParseAddr("192.168.50.200")
	c.Underlay.Plug(c.Outside, "exempt", exempt)
	routePods(c.Outside, nodes[0], c.Network(lab.IPv4), c.Network(lab.IPv6))

	wantSource(t, pod.Host, c.Outside.Echo(lab.IPv4), nodes[0].IP(lab.IPv4))
	wantSource(t, pod.Host, netip.AddrPortFrom(exempt, lab.EchoPort), pod.IP(lab.IPv4))
	wantSource(t, pod.Host, c.Outside.Echo(lab.IPv6), pod.IP(lab.IPv6))
	wantSource(t, c.Outside, remote.Echo(lab.IPv4), nodes[0].Subnet(lab.IPv4).Masked().Addr())
}

func TestSourcePortsAreRandomUnlessTurnedOff(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	for _, random := range []bool{true, false} {
		pod := c.AddNode(lab.NodeOptions{Flags: []string{fmt.Sprintf("--ip-masq-fully-random-disable=%t", !random)}}).AddPod()
		wantEgress(t, c, pod)
		server := listen(t, c.Outside, lab.IPv4)
		kept := 0
		for range 4 {
			client := dial(t, pod.Host, server.addr)
			if _, from := server.await(client, "hello"); int(from.Port()) == client.LocalAddr().(*net.UDPAddr).Port {
				kept++
			}
		}
		if (kept < 4) != random {
			t.Errorf("with random ports %t, %d of 4 flows kept their port", random, kept)
		}
	}
}

func TestRestartsLoseNoPacket(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(2)
	pod, remote := nodes[0].AddPod(), nodes[1].AddPod()
	nodes[0].Sh("iptables-nft -P FORWARD DROP")
	wantEgress(t, c, pod)
	lab.Reach(t, pod, remote)

	streams := []*lab.Stream{pod.Stream(c.Outside.Echo(lab.IPv4)), pod.Stream(c.Outside.Echo(lab.IPv6)), remote.Stream(pod.Echo(lab.IPv4))}
	// Only a new connection asks the NAT rules, and a datagram is not sent again.
	stop := keepDialing(t, pod, map[netip.AddrPort]netip.Addr{c.Outside.Echo(lab.IPv4): nodes[0].IP(lab.IPv4)})

	agent := nodes[0].Agent
	agent.Restart()
	for _, lifetime := range []int{0, 30, 60, 120} {
		agent.Kill()
		agent.Launch()
		time.Sleep(time.Duration(lifetime) * time.Millisecond) // To be killed at different points of its start.
	}
	agent.Kill()
	agent.Start()

	stop()
	wantNoLoss(t, streams...)
	if log := agent.Log(); strings.Contains(log, "repaired") {
		t.Errorf("a restart was taken for a repair:\n%s", log)
	}
}

func TestDamageToTheTableHeals(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(2)
	pod, remote := nodes[0].AddPod(), nodes[1].AddPod()
	const list = "nft --stateless list table inet twill | sort"
	lab.Reach(t, pod, remote)
	for _, damage := range []string{
		"flush ruleset",
		"flush chain inet twill masquerading",
		"flush set inet twill peers-ipv4",
		"insert rule inet twill forward drop",
		"add chain inet twill forward { policy drop; }",
		"add table inet twill { flags dormant; }",
	} {
		nodes[0].Sh("nft '%s'", damage)
		wantEgress(t, c, pod)
		lab.Reach(t, remote, pod)
		waitOutput(t, nodes[0], list, nodes[1].IP(lab.IPv4).String(), true)
	}
	nodes[0].Agent.WaitLog("deleted by nft")
}

func TestFlowThatBeganWithoutMasqueradingRecovers(t *testing.T) {
	t.Parallel()
	for name, before := range map[string]string{
		"seen": "true",
		// More events than the agent's socket holds, so that it never hears of the deletion.
		"events lost": `nft 'add table ip noise; add set ip noise s { type ipv4_addr; }'
			awk 'BEGIN { printf "add element ip noise s { 10.0.0.0"; for (i = 1; i < 40000; i++) printf ", 10.0.%d.%d", i / 256, i % 256; print " }; flush set ip noise s" }' > /run/noise
			until awk '$2 == 12 && $9 > 0 { found = 1 } END { exit !found }' /proc/net/netlink; do nft -f /run/noise; done`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t)
			node := c.AddNode()
			pod := node.AddPod()
			wantEgress(t, c, pod)
			// Another table keeps connection tracking on, as kube-proxy's does.
			node.Sh("nft 'add table ip other; add chain ip other nat { type nat hook postrouting priority 100; }; add rule ip other nat mark 1 masquerade'")

			node.Agent.Signal(syscall.SIGSTOP)
			node.Sh("%s\nnft delete table inet twill", before)
			server := listen(t, c.Outside, lab.IPv4)
			flow := dial(t, pod.Host, server.addr)
			if _, from := server.await(flow, "before"); from.Addr() != pod.IP(lab.IPv4) {
				t.Fatalf("without the table, the flow came from %s", from)
			}
			node.Agent.Signal(syscall.SIGCONT)
			lab.Eventually(t, func() error {
				if _, from := server.await(flow, "after"); from.Addr() != node.IP(lab.IPv4) {
					return errors.New("the flow is still not masqueraded")
				}
				return nil
			})
		})
	}
}

func TestNoPodStartsWithoutTheTable(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	// No other process can change a table that has an owner.
	owner := node.Process("sh", "-c", "(echo 'add table inet twill { flags owner; }'; exec sleep 600) | nft -i")
	owner.Launch()
	waitOutput(t, node, "nft list tables", "inet twill", true)

	node.Agent.Launch()
	node.Agent.WaitLog("write the nftables table inet twill")
	// The answer comes between passes, so the one that failed has ended.
	if output, _ := node.Twill("status"); len(node.SubnetEnv()) > 0 {
		t.Errorf("subnet.env was written:\n%s", output)
	}
	owner.Kill()
	node.Agent.WaitReady()
	wantEgress(t, c, node.AddPod())
}

func TestAResetDoesNotLeaveWithThePodsAddress(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	node := c.AddNode()
	pod := node.AddPod()
	wantEgress(t, c, pod)
	c.Outside.Sh(`nft 'add table inet seen; add chain inet seen in { type filter hook prerouting priority -400; }
		add rule inet seen in ip saddr %s counter; add rule inet seen in ip6 saddr %s counter'`, pod.IP(lab.IPv4), pod.IP(lab.IPv6))
	for _, family := range lab.DualStack {
		conn, err := pod.DialContext(t.Context(), "tcp", c.Outside.Echo(family).String())
		if err == nil {
			_, err = conn.Read(make([]byte, 100))
		}
		if err != nil {
			t.Fatal(err)
		}
		// A late acknowledgement would make a new entry, so the reset has to be the next packet.
		lab.Eventually(t, func() error {
			if sockets := c.Outside.Sh("ss -Htni state established sport = :%d", lab.EchoPort); strings.Contains(sockets, "unacked") {
				return errors.New(sockets)
			}
			return nil
		})
		node.Sh("conntrack -F")
		if err := errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close()); err != nil {
			t.Fatal(err)
		}
		wantEgress(t, c, pod) // It takes the same way, behind the reset.
	}
	if seen := c.Outside.Sh("nft list table inet seen"); strings.Count(seen, "packets 0 ") != 2 {
		t.Errorf("packets left with the pod's address:\n%s", seen)
	}
}
