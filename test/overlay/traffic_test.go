package overlay

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
)

func TestPodsTalkUnderTheirOwnAddresses(t *testing.T) {
	t.Parallel()
	for name, families := range map[string][]lab.Family{"IPv4": lab.IPv4Only, "IPv6": lab.IPv6Only, "dual-stack": lab.DualStack} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: families})
			nodes := c.AddNodes(2)
			pods := podsOn(t, nodes[0], nodes[1], nodes[0])
			want(t, "the number of a pod's addresses", len(pods[0].IPs), len(families))
			wantMTU(t, pods[0], pods[1], 1500-overhead[families[len(families)-1]])

			lab.Reach(t, nodes[0], pods[0])
			lab.Reach(t, nodes[0], pods[1])
			lab.Reach(t, pods[0], nodes[0])
			lab.Reach(t, pods[0], nodes[1])
			for _, family := range families {
				wantSource(t, pods[0].Host, c.Outside.Echo(family), nodes[0].IP(family))
			}
		})
	}
}

func TestServicesWorkWithKubeProxy(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"iptables", "nftables"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			tryServices(t, mode)
		})
	}
}

func tryServices(t *testing.T, mode string) {
	c := lab.New(t, lab.Options{Families: lab.DualStack, KubeProxy: mode})
	nodes := c.AddNodes(2)
	server, neighbour, remote := nodes[0].AddPod(), nodes[0].AddPod(), nodes[1].AddPod()
	service := c.AddService(lab.EchoPort, server)
	for _, family := range lab.DualStack {
		clusterIP, gateway := service.Addr(family), nodes[0].Subnet(family).Addr().Next()
		// A connection that began before kube-proxy knew of the Service was masqueraded.
		for _, protocol := range lab.Protocols {
			for _, pod := range []*lab.Pod{remote, neighbour} {
				pod.WaitDial(protocol, clusterIP)
			}
		}
		wantSource(t, remote.Host, clusterIP, remote.IP(family))
		wantSource(t, neighbour.Host, clusterIP, neighbour.IP(family))
		// kube-proxy masquerades a pod that is led to itself, and all that is not a pod.
		wantSource(t, server.Host, clusterIP, gateway)
		wantSource(t, c.Outside, service.Via(nodes[0], family), gateway)
		wantSource(t, c.Outside, service.Via(nodes[1], family), nodes[1].Subnet(family).Addr())
		wantSource(t, remote.Host, c.Outside.Echo(family), nodes[1].IP(family))
		if err := remote.Transfer(clusterIP, 1<<20); err != nil {
			t.Error(err)
		}
	}
	wantSource(t, nodes[1].Host, service.Addr(lab.IPv4), nodes[1].Subnet(lab.IPv4).Addr())
	if log := nodes[1].Agent.Log(); strings.Contains(log, "kind=nftables") {
		t.Errorf("kube-proxy's changes were taken for damage:\n%s", log)
	}
}

func TestFlannelSharesTheCluster(t *testing.T) {
	t.Parallel()
	lab.NeedFlannel(t)
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	// Each kind has to learn of a node that came before it, and of one that came after.
	before, flannel, after := c.AddNode(), c.AddNode(lab.NodeOptions{Flannel: true}), c.AddNode()
	pods := podsOn(t, before, flannel, after)
	wantMTU(t, pods[0], pods[1], 1500-overhead[lab.IPv6])
	lab.Reach(t, flannel, pods[0])
	lab.Reach(t, before, pods[1])
}

func TestNodesJoinAndLeave(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(2)
	pods := podsOn(t, nodes...)
	stream := pods[0].Stream(pods[1].Echo(lab.IPv4))
	entries := func() string {
		return nodes[0].Sh(`{ ip -4 route; ip -6 route; ip neigh show nud permanent; bridge fdb; } | grep flannel | sort`)
	}
	before := entries()

	third := c.AddNode()
	lab.Mesh(t, pods[0], pods[1], third.AddPod())
	want(t, "the number of entries for a peer", strings.Count(entries(), "\n")-strings.Count(before, "\n"), 2*3)

	third.Remove()
	lab.Eventually(t, func() error {
		if now := entries(); now != before {
			return fmt.Errorf("before the node joined:\n%safter it left:\n%s", before, now)
		}
		return nil
	})
	want(t, "the loss between the other nodes", stream.Stop().Lost, 0)
}

func TestPodsStartAndTalkWhileTheAgentIsStopped(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	nodes := c.AddNodes(2)
	podsOn(t, nodes...)
	for _, n := range nodes {
		n.Agent.Stop()
		want(t, "the exit status", n.Agent.Wait(), 0)
	}
	pods := podsOn(t, nodes...)
	wantSource(t, pods[0].Host, c.Outside.Echo(lab.IPv4), nodes[0].IP(lab.IPv4))
	pods[0].Remove()
}
