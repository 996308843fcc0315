//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestFreshInstall(t *testing.T) {
	c := newCluster(t)
	c.explainFailure(t)
	c.install(t)
	c.startProbes(t)

	for _, step := range []struct {
		name string
		run  func(*testing.T, *cluster)
	}{
		{"agents are confined", agentsAreConfined},
		{"pod to pod", podToPod},
		{"service", service},
		{"node port", throughNodePort},
		{"host port", throughHostPort},
		{"egress", egress},
		{"network policy", networkPolicy},
		{"fast path", fastPath},
		{"kubectl twill", kubectlPlugin},
		{"rolling update", rollingUpdate},
		{"encryption", encryption},
		{"reboot", reboot},
	} {
		// A later step would only wait out its patience on the same fault.
		if !t.Run(step.name, func(t *testing.T) { step.run(t, c) }) {
			return
		}
	}
}

// agentsAreConfined shows that the other steps pass under the manifest's limits.
func agentsAreConfined(t *testing.T, c *cluster) {
	for _, agent := range c.agents(t) {
		if restarts := agent.Status.ContainerStatuses[0].RestartCount; restarts > 0 {
			t.Errorf("%s restarted %d times", agent.Name, restarts)
		}
		facts := c.kubectl(t, "exec", "--namespace", agentNamespace, agent.Name, "--", "sh", "-c",
			"cat /proc/1/attr/current; grep -E 'CapEff|Seccomp:' /proc/1/status; grep ' / ' /proc/mounts")
		want := []string{"CapEff:\t000000c000203400", "Seccomp:\t2", " / overlay ro,"}
		if c.knownNodes {
			want = append(want, "(enforce)")
		}
		for _, fact := range want {
			if !strings.Contains(facts, fact) {
				t.Errorf("%s lacks %q:\n%s", agent.Name, fact, facts)
			}
		}
	}
}

func podToPod(t *testing.T, c *cluster) {
	a, b := c.pair(t)
	eventually(t, func() error { return errors.Join(a.reach(b), b.reach(a)) })

	// The largest packet that the pod may send fits through the tunnel.
	c.kubectl(t, a.exec("sh", "-c", fmt.Sprintf("ping -c1 -W30 -s $(($(cat /sys/class/net/eth0/mtu) - 28)) %s", b.addr))...)
}

// reachesBoth asks a balanced address until both probes have answered.
func reachesBoth(t *testing.T, ask asker, addr netip.Addr, port uint16, a, b probe) {
	t.Helper()
	answered := map[string]bool{}
	eventually(t, func() error {
		got, err := ask(addr, port)
		answered[got.node] = true
		if !answered[a.node] || !answered[b.node] {
			return errors.Join(fmt.Errorf("answers came from %v, want %s and %s", answered, a.node, b.node), err)
		}
		return nil
	})
}

// service includes the hairpin from a pod to itself.
func service(t *testing.T, c *cluster) {
	a, b := c.pair(t)
	services := list[corev1.Service](t, c, "services", "--namespace", probeNamespace)
	reachesBoth(t, a.ask, netip.MustParseAddr(services[0].Spec.ClusterIP), servicePort, a, b)
}

func throughNodePort(t *testing.T, c *cluster) {
	a, b := c.pair(t)
	reachesBoth(t, askFromOutside, a.nodeAddr, nodePort, a, b)
}

func throughHostPort(t *testing.T, c *cluster) {
	a, b := c.pair(t)
	eventually(t, func() error {
		return errors.Join(
			asker(askFromOutside).expect(b.nodeAddr, hostPort, answer{b.node, addrFacing(t, b.nodeAddr)}),
			asker(a.ask).expect(b.nodeAddr, hostPort, answer{node: b.node}),
			asker(b.ask).expect(b.nodeAddr, hostPort, answer{node: b.node}),
		)
	})
}

// egress has the test itself play a server outside the cluster.
func egress(t *testing.T, c *cluster) {
	a, _ := c.pair(t)
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addrFacing(t, a.nodeAddr), 0)))
	must(t, err)
	server := httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "outside", netip.MustParseAddrPort(r.RemoteAddr).Addr())
	})}}
	server.Start()
	defer server.Close()

	outside := netip.MustParseAddrPort(listener.Addr().String())
	eventually(t, func() error {
		return asker(a.ask).expect(outside.Addr(), outside.Port(), answer{"outside", a.nodeAddr})
	})
}

// addrFacing returns the address from which the test reaches a node.
func addrFacing(t *testing.T, node netip.Addr) netip.Addr {
	t.Helper()
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(node, hostPort)))
	must(t, err)
	defer conn.Close()
	return netip.MustParseAddrPort(conn.LocalAddr().String()).Addr()
}

func networkPolicy(t *testing.T, c *cluster) {
	a, b := c.pair(t)
	c.kubectl(t, "apply", "--filename=testdata/deny-ingress.yaml")
	eventually(t, func() error {
		if err := a.reach(b); err == nil || !strings.Contains(err.Error(), "timed out") {
			return errors.Join(errors.New("the policy does not drop the connection"), err)
		}
		return nil
	})
	c.kubectl(t, "delete", "--filename=testdata/deny-ingress.yaml")
	eventually(t, func() error { return errors.Join(a.reach(b), b.reach(a)) })
}

// fastPath shows that the container's limits leave room for eBPF.
func fastPath(t *testing.T, c *cluster) {
	if !c.knownNodes {
		t.Skip("these nodes may lack what the fast path needs")
	}
	a, b := c.pair(t)
	eventually(t, func() error { return a.reach(b) })
	a.chatter(t, b)
	for _, agent := range c.agents(t) {
		eventually(t, func() error {
			flows, err := c.try("exec", "--namespace", agentNamespace, agent.Name, "--", "twill", "flows")
			if err == nil && !strings.Contains(flows, netip.AddrPortFrom(b.addr, echoPort).String()) {
				err = fmt.Errorf("%s lists no flow to the echo server:\n%s", agent.Spec.NodeName, flows)
			}
			return err
		})
	}
}

func rollingUpdate(t *testing.T, c *cluster) {
	old := map[string]bool{}
	for _, agent := range c.agents(t) {
		old[agent.Name] = true
	}
	a, b := c.pair(t)
	a.pingThrough(t, b, func() {
		c.kubectl(t, "rollout", "restart", "--namespace", agentNamespace, agentDaemonSet)
		c.awaitAgents(t)
	})
	for _, agent := range c.agents(t) {
		if old[agent.Name] {
			t.Errorf("%s was not replaced", agent.Name)
		}
	}
	eventually(t, func() error { return a.reach(b) })
}

// encryption changes from VXLAN to WireGuard with a rolling update, as an operator would.
func encryption(t *testing.T, c *cluster) {
	if !c.knownNodes {
		t.Skip("these nodes may lack WireGuard")
	}
	a, b := c.pair(t)
	a.pingThrough(t, b, func() {
		c.kubectl(t, "create", "configmap", "--namespace", agentNamespace, "kube-flannel-cfg", `--from-literal=net-conf.json={"Backend": {"Type": "wireguard"}}`)
		c.kubectl(t, "rollout", "restart", "--namespace", agentNamespace, agentDaemonSet)
		c.awaitAgents(t)
		eventually(t, func() error {
			for _, node := range list[corev1.Node](t, c, "nodes") {
				const prefix = "flannel.alpha.coreos.com/"
				if node.Annotations[prefix+"backend-type"] != "wireguard" || node.Annotations[prefix+"backend-offers"] != "" {
					return fmt.Errorf("the change has not ended on %s: %s", node.Name, node.Annotations)
				}
			}
			return nil
		})
	})
	for _, agent := range c.agents(t) {
		links := c.kubectl(t, "exec", "--namespace", agentNamespace, agent.Name, "--", "cat", "/proc/net/dev")
		if !strings.Contains(links, "flannel-wg:") || strings.Contains(links, "flannel.1:") {
			t.Errorf("%s should have WireGuard's device alone:\n%s", agent.Spec.NodeName, links)
		}
	}
	eventually(t, func() error { return errors.Join(a.reach(b), b.reach(a)) })
}

func reboot(t *testing.T, c *cluster) {
	if c.reboot == nil {
		t.Skip("set REBOOT to a command that restarts a node")
	}
	// A kind node keeps its boot ID, but no container outlives a restart.
	containerOf := func(p probe) string {
		return c.kubectl(t, "get", "pod", "--namespace", probeNamespace, p.name, "--output=jsonpath={.status.containerStatuses[0].containerID}")
	}
	survivor, victim := c.pair(t)
	if strings.Contains(victim.node, "control-plane") {
		survivor, victim = victim, survivor
	}
	before := containerOf(victim)
	c.reboot(t, victim.node)

	eventually(t, func() error {
		for _, back := range c.probes(t) {
			if back.node == victim.node && containerOf(back) != before {
				return errors.Join(
					survivor.reach(back),
					back.reach(survivor),
					asker(askFromOutside).expect(back.nodeAddr, hostPort, answer{node: back.node}),
				)
			}
		}
		return fmt.Errorf("the probe on %s has not started again", victim.node)
	})
	c.awaitAgents(t)
}
