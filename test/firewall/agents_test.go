package firewall_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/subnet"
)

const secondSubnetFile = "/run/flannel/second.env"

// A second is another agent on a node, as Flannel documents it, with a container on its subnet.
type second struct {
	*lab.Process
	container *lab.Host
	flags     []string
}

func addSecond(t *testing.T, node *lab.Node, prefix string) second {
	t.Helper()
	s := second{flags: []string{"--etcd-prefix=" + prefix, "--subnet-file=" + secondSubnetFile}}
	s.Process = node.Process(node.Agent.Path, slices.Concat(node.Agent.Args, s.flags, []string{"--healthz-port=8082"})...)
	s.Ready = func() error { _, err := node.Get("http://127.0.0.1:8082/readyz"); return err }
	s.Start()
	text, _ := node.ReadFile(secondSubnetFile) // Without one, it does not parse.
	env, err := subnet.ParseEnv([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	gateway := env.Gateways[lab.IPv4]
	s.container = lab.NewHost(t, "container", sandbox.NewNet(t), gateway.Addr().Next())
	node.Sh("ip link add docker0 up type bridge; ip addr add %s dev docker0; ip link add container up master docker0 type veth peer name eth0 netns %s", gateway, filepath.Base(s.container.Path()))
	s.container.Sh("ip addr add %s/24 dev eth0; ip link set eth0 up; ip route add default via %s", s.container.IPs[0], gateway.Addr())
	return s
}

func putNetwork(t *testing.T, c *lab.Cluster, prefix, backend string) {
	t.Helper()
	if _, err := c.Etcd.Client.Put(t.Context(), prefix+"/config", fmt.Sprintf(`{"Network": "10.9.0.0/16", "Backend": %s}`, backend)); err != nil {
		t.Fatal(err)
	}
}

func TestTwoAgentsShareAHost(t *testing.T) {
	t.Parallel()
	for name, backend := range map[string]string{"vxlan": `{"Type": "vxlan", "VNI": 2}`, "host-gw": `{"Type": "host-gw"}`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Etcd: true, Backend: name})
			putNetwork(t, c, "/second", backend)
			nodes := c.AddNodes(2)
			node, pods := nodes[0], []*lab.Pod{nodes[0].AddPod(), nodes[1].AddPod()}
			node.Sh("iptables-nft -P FORWARD DROP; iptables-nft -t nat -A POSTROUTING -o wg0 -j ACCEPT")
			waitOutput(t, node, everyRule, "-j TWILL-POSTRTG", true)
			wantEgress(t, c, pods[0])
			lab.Mesh(t, pods...)
			repairs := strings.Count(node.Agent.Log(), "repaired")

			stream := pods[0].Stream(pods[1].Echo(lab.IPv4))
			near, far := addSecond(t, node, "/second"), addSecond(t, nodes[1], "/second")
			wantSecond := func() {
				t.Helper()
				wantSource(t, near.container, far.container.Echo(lab.IPv4), near.container.IPs[0])
				wantSource(t, near.container, c.Outside.Echo(lab.IPv4), node.IP(lab.IPv4))
			}
			wantSecond()
			if log := node.Agent.Log(); strings.Count(log, "repaired") > repairs {
				t.Errorf("the second agent disturbed the first:\n%s", log)
			}
			for network, args := range map[string][]string{"10.244.": {"status"}, "10.9.": {"status", near.flags[1]}} {
				if output, err := node.Twill(args...); err != nil || !strings.Contains(output, network) {
					t.Errorf("%s: %v, and no %s in:\n%s", args, err, network, output)
				}
			}
			if output, _ := node.Twill(node.Agent.Args...); !strings.Contains(output, "already running") {
				t.Errorf("another agent for the first network says:\n%s", output)
			}

			// Each keeps its own things in whatever order they start.
			secondStream := near.container.Stream(far.container.Echo(lab.IPv4))
			node.Agent.Stop()
			near.Restart()
			node.Agent.Start()
			wantNoLoss(t, secondStream)
			wantSecond()
			if log := near.Log(); strings.Contains(log, "repaired") {
				t.Errorf("the first agent disturbed the second:\n%s", log)
			}

			near.Stop()
			if output, err := node.Twill(append([]string{"uninstall", "--keep-lease"}, near.flags...)...); err != nil {
				t.Fatalf("%v:\n%s", err, output)
			}
			wantNoLoss(t, stream)
			left := node.Sh("%s; ip link; ip route | grep -v docker0; find /var/lib/twill /run/flannel", everyRule)
			for _, trace := range []string{"10.9.", "twill-2", "POSTRTG-2", "flannel.2", "agent-2", "second.env"} {
				if strings.Contains(left, trace) {
					t.Errorf("%s is left in:\n%s", trace, left)
				}
			}
			wantEgress(t, c, node.AddPod())
			if log := node.Agent.Log(); strings.Contains(log, "repaired") {
				t.Errorf("the uninstall disturbed the first agent:\n%s", log)
			}
		})
	}
}

func TestASecondAgentDoesNotTakeTheFirstsDevice(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	putNetwork(t, c, "/second", `{"Type": "vxlan"}`)
	nodes := c.AddNodes(2)
	pod, remote := nodes[0].AddPod(), nodes[1].AddPod()
	lab.Reach(t, pod, remote)
	stream := pod.Stream(remote.Echo(lab.IPv4))
	agent := nodes[0].Process(lab.Binary("twill"), append(slices.Clone(nodes[0].Agent.Args), "--etcd-prefix=/second", "--subnet-file="+secondSubnetFile, "--healthz-port=0")...)
	agent.Launch()
	agent.WaitLog("give each network its own VNI")
	stream.WaitFlowing()
	wantNoLoss(t, stream)
	if log := nodes[0].Agent.Log(); strings.Contains(log, "repaired") {
		t.Errorf("the second agent disturbed the first:\n%s", log)
	}
}
