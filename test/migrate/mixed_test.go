package migrate_test

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
)

func TestEitherAgentWorksWithEitherPlugin(t *testing.T) {
	lab.NeedFlannel(t)
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	ourAgent, ourPlugin := c.AddNode(), c.AddNode(lab.NodeOptions{Flannel: true})
	ourAgent.InstallPlugins(lab.Flannel)
	ourPlugin.InstallPlugins(lab.Twill)
	pods := []*lab.Pod{ourAgent.AddPod(), ourPlugin.AddPod()}
	lab.Mesh(t, pods...)
	for _, pod := range pods {
		lab.Reach(t, pod, c.Outside)
		pod.Remove()
	}
}

// Canal's pods have a veth and a route each, and no bridge. The reference ptp
// plugin makes the same.
func TestAgentAloneAsCanalRunsIt(t *testing.T) {
	c := lab.New(t, lab.Options{Flags: []string{"--network-policy=off", "--ip-blackhole-route"}})
	nodes := c.AddNodes(2)
	var pods []*lab.Pod
	for _, node := range nodes {
		node.Sh("rm /opt/cni/bin/*; ln -s %[1]s/ptp %[1]s/host-local /opt/cni/bin", referenceDir)
		node.WriteFile(lab.ConflistPath, fmt.Sprintf(`{"name": "k8s-pod-network", "cniVersion": "0.3.1", "plugins": [
			{"type": "ptp", "mtu": 1450, "ipam": {"type": "host-local", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}]}}]}`, node.Subnet(lab.IPv4)))
		pods = append(pods, node.AddPod())
	}
	stream := pods[0].Stream(pods[1].Echo(lab.IPv4))
	nodes[0].Agent.Restart()
	stream.WaitFlowing()
	if loss := stream.Stop(); loss.Lost > 0 {
		t.Errorf("a restart cost %+v", loss)
	}
	lab.Mesh(t, pods...)
	lab.Reach(t, pods[0], c.Outside)
	if links := nodes[0].Sh("ip link"); strings.Contains(links, "cni0") {
		t.Errorf("the agent made a bridge:\n%s", links)
	}
}
