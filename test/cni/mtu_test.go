package cni_test

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// waitForMTU waits until both ends of each pod's veth, and their bridge, have an MTU.
func waitForMTU(t *testing.T, want int, pods ...*lab.Pod) {
	t.Helper()
	lab.Eventually(t, func() error {
		for _, p := range pods {
			got := [3]int{linkOf(t, p.Host, "eth0").MTU, linkOf(t, p.Node.Host, p.Result.Interfaces[1].Name).MTU, linkOf(t, p.Node.Host, "cni0").MTU}
			if got != [3]int{want, want, want} {
				return fmt.Errorf("%s, its port and the bridge have the MTUs %d, want %d", p, got, want)
			}
		}
		return nil
	})
}

// wantLargeDatagramArrives sends one datagram of several packets, each as large as the sender may.
func wantLargeDatagramArrives(t *testing.T, from, to *lab.Pod) {
	t.Helper()
	for _, ip := range to.IPs {
		receiver := listen(t, to.Host, "udp", ":0")
		target := &net.UDPAddr{IP: ip.AsSlice(), Port: receiver.LocalAddr().(*net.UDPAddr).Port}
		deliver(t, listen(t, from.Host, "udp", ":0"), make([]byte, 4000), target, receiver)
	}
}

func TestRunningPodsFollowTheMTU(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack}).AddNode()
	old, own := n.AddPod(), n.AddPod()
	own.Sh("ip link set eth0 mtu 1300")
	conflist := n.Sh("cat %s", lab.ConflistPath)
	n.WriteFile(lab.ConflistPath, strings.Replace(conflist, `"hairpinMode"`, `"mtu": 1430, "hairpinMode"`, 1))
	stated := n.AddPod()
	n.WriteFile(lab.ConflistPath, conflist)

	n.Sh("ip link set eth0 mtu 1400")
	lab.Eventually(t, func() error {
		if mtu := linkOf(t, old.Host, "eth0").MTU; mtu != 1330 || n.SubnetEnv()["FLANNEL_MTU"] != "1330" {
			return fmt.Errorf("the pod has the MTU %d", mtu)
		}
		return nil
	})
	wantEqual(t, "the MTU that the conflist states", linkOf(t, stated.Host, "eth0").MTU, 1430)
	stated.Remove()
	fresh := n.AddPod()
	waitForMTU(t, 1330, old, fresh)
	wantLargeDatagramArrives(t, old, fresh)

	// An agent that starts learns from subnet.env what the pods have.
	n.Agent.Stop()
	n.Sh("ip link set eth0 mtu 1450")
	n.Agent.Start()
	wantEqual(t, "the MTU once the node is ready", linkOf(t, old.Host, "eth0").MTU, 1380)
	waitForMTU(t, 1380, old, fresh)
	wantEqual(t, "the MTU that a pod chose", linkOf(t, own.Host, "eth0").MTU, 1300)
	wantNoText(t, n.Agent.FullLog(), "problem")
	wantNoText(t, old.Sh("ip link")+n.Sh("ip link"), "podns")
}

func TestAgentHoldsNoNamespaceOfARemovedPod(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Options{Etcd: true}).AddNode()
	stays, goes, dropped := n.AddPod(), n.AddPod(), n.AddPod()
	n.Sh("ip link set eth0 mtu 1400")
	waitForMTU(t, 1350, stays, goes, dropped)
	goes.Remove()
	dropped.Close() // As a runtime that crashed would, with no DEL.
	lab.Eventually(t, func() error {
		if strings.Contains(n.Sh("ip link"), dropped.Result.Interfaces[1].Name) {
			return fmt.Errorf("%s still has its port", dropped)
		}
		// The node knows a namespace by an id for as long as that lives.
		if ids := n.Sh("ip netns list-id"); strings.Count(ids, "nsid") != strings.Count(n.Sh("ip link"), "link-netns") {
			return fmt.Errorf("the node knows more namespaces than it has links to:\n%s", ids)
		}
		return nil
	})
	n.Sh("ip link set eth0 mtu 1450")
	waitForMTU(t, 1400, stays)
}

func TestPodsThatCannotFollowTheMTUAreNamed(t *testing.T) {
	t.Parallel()
	n := lab.New(t).AddNode()
	p := n.AddPod(lab.PodOptions{Name: "cart"})
	n.Agent.SetCapability(unix.CAP_SYS_ADMIN, false)
	n.Agent.Stop()
	n.Sh("ip link set eth0 mtu 1400")
	n.Agent.Start()
	n.Agent.WaitLog("default/cart cannot follow the new MTU")
	wantEqual(t, "the port's MTU", linkOf(t, n.Host, p.Result.Interfaces[1].Name).MTU, 1450)

	// A later agent finishes the change, although subnet.env no longer shows it.
	n.Agent.SetCapability(unix.CAP_SYS_ADMIN, true)
	n.Agent.Restart()
	waitForMTU(t, 1350, p)
}

func TestPodSendsLessThanItTakesDuringAChangeOfBackend(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack, Backend: `{"Type": "host-gw"}`})
	nodes := c.AddNodes(2)
	a, b := nodes[0].AddPod(), nodes[1].AddPod()
	change := func(n *lab.Node) {
		n.WriteFile(lab.NetConfPath, strings.Replace(n.Sh("cat %s", lab.NetConfPath), "host-gw", "vxlan", 1))
		n.Agent.Restart()
	}
	waitForLimits := func(p *lab.Pod, want int) {
		t.Helper()
		lab.Eventually(t, func() error {
			if routes := p.Sh("ip route; ip -6 route"); strings.Count(routes, "mtu 1430")+strings.Count(routes, "mtu lock 1430") != want {
				return fmt.Errorf("want %d limited routes in\n%s", want, routes)
			}
			return nil
		})
	}
	change(nodes[0])
	late := nodes[0].AddPod()
	waitForMTU(t, 1500, a, late)
	waitForLimits(a, 4)
	waitForLimits(late, 4)
	wantLargeDatagramArrives(t, b, late)

	change(nodes[1])
	waitForMTU(t, 1430, a, late)
	waitForMTU(t, 1430, b)
	waitForLimits(a, 0)
	wantLargeDatagramArrives(t, a, b)
}
