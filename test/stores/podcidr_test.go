package stores

import (
	"fmt"
	"net/netip"
	"testing"

	"twill/internal/lab"
)

func TestANodeWithOneFamilyKeepsIt(t *testing.T) {
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	old := c.AddNode(lab.NodeOptions{PodCIDRs: []netip.Prefix{c.Subnet(lab.IPv4, 1)}, Annotations: map[string]string{prefix + "node-public-ipv6": "none"}})
	dual := c.AddNodes(2)
	old.Agent.WaitLog("has no IPv6 podCIDR")
	a, b, d := old.AddPod(), dual[0].AddPod(), dual[1].AddPod()
	expect(t, "the addresses of the old node's pod", len(a.IPs), 1)
	a.WaitDial("tcp", b.Echo(lab.IPv4))
	b.WaitDial("tcp", a.Echo(lab.IPv4))
	lab.Mesh(t, b, d)

	t.Log("a peer's garbled IPv6 address leaves its IPv4")
	dual[0].Agent.Stop()
	dual[0].Patch(`{"metadata": {"annotations": {"%spublic-ipv6": "garbled"}}}`, prefix)
	dual[1].Agent.WaitLog("garbled")
	must(t, routes(dual[1], c.Subnet(lab.IPv4, 2).String(), true)())

	t.Log("it comes up from its saved lease too")
	c.API.Cut()
	old.Agent.Stop()
	old.Sh("rm %s", lab.SubnetEnvPath)
	old.Agent.Launch()
	lab.Eventually(t, func() error { _, err := old.ReadFile(lab.SubnetEnvPath); return err })
}

func TestANodeKeepsItsSubnetWhileItIsAlive(t *testing.T) {
	c := &kubeCluster{Cluster: lab.New(t), t: t}
	holder, observer := c.AddNode(), c.AddNode()
	held, client := holder.AddPod(), observer.AddPod()
	rival := c.AddNode(lab.NodeOptions{PodCIDRs: holder.PodCIDRs, Stopped: true})
	goesTo := func(node *lab.Node) {
		t.Helper()
		lab.Eventually(t, func() error {
			_, err := observer.Exec("sh", "-c", fmt.Sprintf(`bridge fdb | grep "$(ip neigh show 10.244.1.0 | cut -d' ' -f5) .* dst %s "`, node.IP(lab.IPv4)))
			return err
		})
	}
	setReady := func(status string) {
		c.patch(holder.Name, `{"status": {"conditions": [{"type": "Ready", "status": "`+status+`"}]}}`, "status")
	}
	rival.Agent.Launch()
	rival.Agent.WaitLog("overlaps that of node1, which is older and Ready")
	expect(t, "the new node's subnet.env", len(rival.SubnetEnv()), 0)

	setReady("Unknown")
	rival.Agent.WaitReady()
	goesTo(rival)

	setReady("True")
	observer.Agent.WaitLog("node1, which is Ready, keeps it")
	goesTo(holder)
	lab.Mesh(t, held, client)

	holder.Patch(`{"metadata": {"finalizers": ["example.com/wait"]}}`)
	holder.Unregister()
	goesTo(rival)
}

// The agent has only the manifest's rights.
func TestAgentFindsThePodNetworkWhereverTheClusterStatesIt(t *testing.T) {
	server := func(key, args string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Node, metadata: {name: server, labels: {node-role.kubernetes.io/control-plane: "true"}, annotations: {%s: '%s'}}}`, key, args)
	}
	for name, statement := range map[string]struct{ object, want string }{
		"k3s by default": {server("k3s.io/node-args", `["server"]`), "10.42.0.0/16"},
		"RKE2":           {server("rke2.io/node-args", `["server","--cluster-cidr","10.40.0.0/14","--debug"]`), "10.40.0.0/14"},
		"a static pod": {`{apiVersion: v1, kind: Pod, metadata: {namespace: kube-system, name: kube-controller-manager-a, labels: {tier: control-plane}},
  spec: {containers: [{name: c, image: i, command: [kube-controller-manager, --cluster-cidr=10.32.0.0/12]}]}}`, "10.32.0.0/12"},
		"kube-proxy": {`{apiVersion: v1, kind: ConfigMap, metadata: {namespace: kube-system, name: kube-proxy}, data: {config.conf: "clusterCIDR: 10.42.0.0/15"}}`, "10.42.0.0/15"},
	} {
		t.Run(name, func(t *testing.T) {
			c := lab.New(t, lab.Options{NetConf: `{"Network": null}`, Networks: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")}})
			c.API.Apply("# YAML\n" + statement.object)
			expect(t, "the pod network", c.AddNode().SubnetEnv()["FLANNEL_NETWORK"], statement.want)
		})
	}
}
