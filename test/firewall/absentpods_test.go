package firewall_test

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

func TestNothingForPodsLeavesWhileTheStoreIsDown(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack, Backend: "host-gw"})
	nodes := c.AddNodes(2)
	node, pod, remote := nodes[0], nodes[0].AddPod(), nodes[1].AddPod()
	lab.Mesh(t, pod, remote)
	c.Outside.Sh(`nft 'add table inet watch; add counter inet watch leaked; add chain inet watch seen { type filter hook prerouting priority -400; }
add rule inet watch seen ip daddr %s counter name leaked; add rule inet watch seen ip6 daddr %s counter name leaked'`, c.Network(lab.IPv4), c.Network(lab.IPv6))
	startFromSavedLease := func() {
		node.Sh("rm %s", lab.SubnetEnvPath)
		node.Agent.Launch()
		waitOutput(t, node, "cat "+lab.SubnetEnvPath, "FLANNEL_MTU", true)
	}
	wantRefused := func(to netip.Addr) {
		t.Helper()
		lab.Eventually(t, func() error { // ICMP errors are rate-limited, and leaks are counted apart.
			_, err := pod.Dial("tcp", netip.AddrPortFrom(to, lab.EchoPort))
			if !strings.Contains(c.Outside.Sh("nft list counter inet watch leaked"), "packets 0 ") {
				t.Fatalf("a packet for %s left by the default route", to)
			}
			if !errors.Is(err, unix.EHOSTUNREACH) {
				return fmt.Errorf("to %s: %w", to, errors.Join(errors.New("not refused"), err))
			}
			return nil
		})
	}

	// After a restart, the last agent's routes to peers still hold.
	node.Agent.Stop()
	c.Etcd.Stop()
	streams := []*lab.Stream{pod.Stream(remote.Echo(lab.IPv4)), pod.Stream(remote.Echo(lab.IPv6))}
	startFromSavedLease()
	lab.Mesh(t, pod, remote)
	wantNoLoss(t, streams...)
	for _, family := range lab.DualStack {
		wantRefused(c.Subnet(family, 0).Addr().Next()) // etcd picks subnets at random, but never the first.
	}

	// After a boot there are none.
	node.Agent.Stop()
	node.Sh("nft flush ruleset; ip route flush proto 116; ip -6 route flush proto 116")
	startFromSavedLease()
	for _, family := range lab.DualStack {
		wantRefused(remote.IP(family))
	}
	c.Etcd.Start()
	node.Agent.WaitReady()
	lab.Mesh(t, pod, remote)
}
