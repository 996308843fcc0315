package migrate_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
	"twill/internal/ops/install"
)

const migrate = "migrate --image " + twillImage

// eachFlannel runs a test against the played Flannel and against the real one.
func eachFlannel(t *testing.T, s setup, test func(*cluster)) {
	t.Run("played", func(t *testing.T) { test(newCluster(t, s)) })
	s.upstream = true
	t.Run("upstream", func(t *testing.T) { test(newCluster(t, s)) })
}

// addPod waits for subnet.env, as a runtime would by trying again.
func (k *kubelet) addPod(hostPorts ...int32) *lab.Pod {
	k.c.until(func() error { _, err := k.ReadFile(lab.SubnetEnvPath); return err })
	var options lab.PodOptions
	for _, port := range hostPorts {
		options.Ports = append(options.Ports, corev1.ContainerPort{ContainerPort: 80, HostPort: port})
	}
	return k.AddPod(options)
}

func (k *kubelet) hostPort(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(k.IP(lab.IPv4), port)
}

// withoutLoss makes a change under traffic between two pods, and out of the cluster.
func (c *cluster) withoutLoss(a, b *lab.Pod, change func()) {
	c.Helper()
	streams := map[string]*lab.Stream{}
	for _, family := range c.Options.Families {
		streams[fmt.Sprint("pod to pod, ", family)] = a.Stream(b.Echo(family))
		streams[fmt.Sprint("egress, ", family)] = b.Stream(c.Outside.Echo(family))
	}
	change()
	for name, stream := range streams {
		stream.WaitFlowing()
		loss := stream.Stop()
		if c.Logf("%s: %+v", name, loss); loss.Lost > 0 {
			c.Errorf("%s lost packets", name)
		}
	}
	// New connections work too.
	lab.Mesh(c.T, a, b)
	lab.Reach(c.T, a, c.Outside)
	lab.Reach(c.T, b, c.Outside)
}

// traces lists what of twill's is on a node, outside its plugins.
func (k *kubelet) traces() string {
	return k.Sh(`{ nft list tables; iptables-save; ip6tables-save; ip link; find /var/lib/twill /run/flannel/twill -type f -o -type s; find /sys/fs/bpf; } 2>/dev/null | grep twill || true
		ip route show proto 116; ip -6 route show proto 116; ip route show type unreachable
		for link in $(ls /sys/class/net); do tc filter show dev $link ingress; tc filter show dev $link egress; done 2>/dev/null || true`)
}

func TestTakeoverAndReturn(t *testing.T) {
	for name, s := range map[string]setup{
		"vxlan dual-stack from the manifest": {Options: lab.Options{Families: lab.DualStack}},
		"host-gw from the chart":             {Options: lab.Options{Backend: "host-gw"}, chart: true},
	} {
		t.Run(name, func(t *testing.T) { eachFlannel(t, s, takeoverAndReturn) })
	}
}

func takeoverAndReturn(c *cluster) {
	nodes := c.addNodes(2)
	a, b, doomed := nodes[0].addPod(8080), nodes[1].addPod(), nodes[1].addPod()
	flannel, config := c.daemonSet().Spec, c.kubectl("get", "--namespace="+namespace, "configmap/kube-flannel-cfg", "--output=json")

	c.withoutLoss(a, b, func() {
		output := c.succeeds(migrate, "[1/2] node1: twill is ready", "[2/2] node2: twill is ready", "Every node runs twill")
		c.wantTwill(nodes, "audit")
		twill := c.daemonSet().Spec
		was, is := flannel.Template.Spec.Containers[0], twill.Template.Spec.Containers[0]
		if !cmp.Equal(twill.UpdateStrategy, flannel.UpdateStrategy) || !slices.Equal(is.Command, was.Command) || !slices.Equal(is.Args[:len(was.Args)], was.Args) {
			c.Errorf("the strategy or the flags changed:\n%s", cmp.Diff(flannel, twill))
		}
		// The command that it printed is the one that enforces.
		c.kubectl(strings.Fields(regexp.MustCompile(`kubectl (.* set env .*)`).FindStringSubmatch(output)[1])...)
		c.restartAgents()
		c.wantTwill(nodes, "enforce")
	})
	c.Outside.WaitDial("tcp", nodes[0].hostPort(8080))
	c.kubectl("get", "validatingadmissionpolicybinding/twill-own-lease")
	c.removes(doomed)
	doomed = nodes[0].addPod()
	lab.Mesh(c.T, doomed, b)

	c.withoutLoss(a, b, func() {
		c.succeeds("migrate --back", "[2/2] node2: Flannel is ready", "kept twill's bandwidth, loopback", "Every node runs Flannel")
	})
	if diff := cmp.Diff(flannel, c.daemonSet().Spec); diff != "" {
		c.Errorf("the DaemonSet is not as it was (-before +after):\n%s", diff)
	}
	if config != c.kubectl("get", "--namespace="+namespace, "configmap/kube-flannel-cfg", "--output=json") {
		c.Error("the ConfigMap was changed")
	}
	const kinds = "clusterroles,clusterrolebindings,roles,rolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings,configmaps,pods"
	if left := regexp.MustCompile(`.*twill.*`).FindAllString(c.kubectl("get", kinds, "--all-namespaces", "--output=name"), -1); left != nil {
		c.Errorf("left in the cluster: %s", left)
	}
	for _, k := range nodes {
		if left := k.traces() + k.Sh("ls /opt/cni/bin | grep twill || true"); left != "" {
			c.Errorf("left on %s:\n%s", k, left)
		}
	}
	// twill's filter would take a new node for a stranger, and its policy a new pod.
	lab.Mesh(c.T, c.addNodes(1)[0].addPod(), a, nodes[1].addPod())
	c.Outside.WaitDial("tcp", nodes[0].hostPort(8080))
	c.removes(doomed)
}

func (c *cluster) wantTwill(nodes []*kubelet, mode string) {
	c.Helper()
	for _, k := range nodes {
		if status := k.Run(lab.Binary("twill"), "policy", "status"); !strings.Contains(status, "mode: "+mode) {
			c.Errorf("%s: want policy in %s mode: %s", k, mode, status)
		}
		if !strings.Contains(k.traces(), "table inet twill") {
			c.Errorf("%s lacks twill's table", k)
		}
		c.until(func() error {
			if rules := k.Sh("iptables-save; ip6tables-save"); strings.Contains(rules, "FLANNEL") {
				return fmt.Errorf("%s still has Flannel's rules:\n%s", k, rules)
			}
			return nil
		})
	}
}

// removes checks that the node's plugin frees the address of a pod, whoever made it.
func (c *cluster) removes(pod *lab.Pod) {
	c.Helper()
	file := "/var/lib/cni/networks/cbr0/" + pod.IP(lab.IPv4).String()
	pod.Node.Run("test", "-e", file)
	pod.Remove()
	pod.Node.Run("test", "!", "-e", file)
}

// interrupts runs twill until something has happened.
func (c *cluster) interrupts(command string, happened func() bool) {
	c.Helper()
	process := c.launch(strings.Fields(command)...)
	c.until(func() error {
		if !happened() {
			return fmt.Errorf("twill %s has got no further than:\n%s", command, process.Log())
		}
		return nil
	})
	process.Stop()
}

// stopsAfterTheImage runs a takeover that must time out among the agents. On a
// busy machine, so short a time may not do for trying the image.
func (c *cluster) stopsAfterTheImage(want ...string) {
	c.Helper()
	for timeout := time.Second; timeout < time.Minute; timeout *= 2 {
		if output := c.fails(fmt.Sprint("migrate --timeout=", timeout)); !strings.Contains(output, "Nothing was changed") {
			c.printed("migrate", output, want)
			return
		}
	}
	c.Fatal("it never got past the image")
}

func TestStopsAtTheFirstNodeThatFailsAndCarriesOn(t *testing.T) {
	c := newCluster(t, setup{})
	nodes := c.addNodes(3)
	a, b := nodes[0].addPod(), nodes[1].addPod()
	c.withoutLoss(a, b, func() {
		t.Log("an image that a node cannot pull changes nothing")
		nodes[0].lacksImage = true
		c.fails(migrate+" --timeout=1s", "stopped at node1", "Nothing was changed")
		c.until(func() error {
			if left := c.kubectl("get", "clusterroles,configmaps,pods", "--all-namespaces", "--output=name"); strings.Contains(left, "twill") {
				return fmt.Errorf("something of twill's is left:\n%s", left)
			}
			return nil
		})
		if c.daemonSet().Generation != 1 {
			t.Fatal("the DaemonSet was changed")
		}

		t.Log("a node that gets no new pod holds up each further run")
		nodes[0].lacksImage, nodes[0].refused = false, true
		c.interrupts(migrate, func() bool { return nodes[0].agent == nil })
		c.stopsAfterTheImage("only 2 of 3 nodes have an agent's pod")

		t.Log("and so does one whose agent does not start")
		nodes[0].refused, nodes[0].crashes = false, true
		c.until(func() error {
			if !nodes[0].crashed {
				return fmt.Errorf("%s has not tried twill's agent", nodes[0])
			}
			return nil
		})
		c.stopsAfterTheImage("stopped at node1", "CrashLoopBackOff", "--back")
		if nodes[1].starts+nodes[2].starts != 2 {
			t.Fatal("it went on to another node")
		}
		nodes[0].crashes = false
		c.succeeds("migrate", "Every node runs twill")
	})
	c.wantTwill(nodes, "audit")
	if strategy := c.daemonSet().Spec.UpdateStrategy; strategy.RollingUpdate == nil || strategy.RollingUpdate.MaxUnavailable.IntVal != 2 {
		t.Errorf("the update strategy is left as %v", strategy)
	}

	t.Log("a further run restarts nothing, and keeps a mode that was set")
	c.kubectl("set", "env", "--namespace="+namespace, "daemonset/"+daemonSet, "FLANNELD_TUNNEL_FILTER=enforce")
	if output := c.succeeds("migrate", "NETWORK_POLICY=enforce"); strings.Contains(output, "TUNNEL_FILTER") || nodes[0].starts != 2 {
		t.Errorf("%s started %d agents", nodes[0], nodes[0].starts)
	}

	t.Log("twill's template never replaces the saved one, whichever variables are removed")
	c.kubectl("set", "env", "--namespace="+namespace, "daemonset/"+daemonSet, "FLANNELD_TUNNEL_FILTER-", "FLANNELD_NETWORK_POLICY-", "FLANNELD_FAST_PATH-")
	c.succeeds("migrate")
	c.succeeds("migrate --back --dry-run", "to:       localhost/flannel")

	t.Log("nor does it undo an upgrade that was made some other way")
	c.kubectl("set", "image", "--namespace="+namespace, "daemonset/"+daemonSet, "*=localhost/twill:v0.2.0")
	c.succeeds("migrate --dry-run", "localhost/twill:v0.2.0")

	t.Log("uninstalling")
	c.fails("uninstall --cluster", "would lose their network: default/pod1, default/pod2")
	c.succeeds("uninstall --cluster --force --dry-run", "node1, node2, node3")
	lab.Mesh(t, a, b)
	a.Remove()
	c.kubectl("delete", "pod", b.Name, "--force") // The node still has it.
	c.fails("uninstall --cluster", "[1/3] node1: uninstalled", "stopped at node2", "pods are attached to cni0")
	c.succeeds("uninstall --cluster --force", "[3/3] node3: uninstalled")
	for _, k := range nodes {
		left := k.traces() + k.Sh("{ ip link; ls /opt/cni/bin /etc/cni/net.d /var/lib/cni/networks; } 2>&1 | grep -E 'flannel|cni0|cbr0|twill' || true") + k.Annotation("backend-data")
		if left != "" {
			t.Errorf("left on %s:\n%s", k, left)
		}
	}
	c.fails("migrate", "no DaemonSet runs")
}

func (c *cluster) configure(key, text string) {
	c.Helper()
	c.kubectl("patch", "--namespace="+namespace, "configmap/kube-flannel-cfg", "--patch", fmt.Sprintf(`{"data": {%q: %q}}`, key, text))
}

func TestChecksChangeNothing(t *testing.T) {
	c := newCluster(t, setup{})
	node := c.addNodes(1)[0]
	c.succeeds(migrate+" --dry-run", "Kubernetes v1.", "backend vxlan", "localhost/flannel:v0.28.9", "port 8081", "set env")
	c.fails("migrate", "--image")
	c.fails("migrate --back", "already runs Flannel")

	// Flannel's default backend publishes no type.
	c.configure("net-conf.json", `{"Network": "10.244.0.0/16"}`)
	const publish = `{"metadata": {"annotations": {"flannel.alpha.coreos.com/backend-type": %q}}}`
	node.Patch(publish, "")
	c.succeeds(migrate+" --dry-run", "backend udp")
	node.Patch(publish, "vxlan")

	c.configure("net-conf.json", `{"Network": "10.244.0.0/16", "SubnetLength": 1, "Backend": {"Type": "tencent-vpc"}}`)
	c.configure("cni-conf.json", `{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [
		{"type": "flannel", "delegate": {"mtu": "1400"}}]}`)
	c.kubectl("patch", "node", node.Name, "--subresource=status", "--patch",
		`{"status": {"nodeInfo": {"kernelVersion": "5.4.0-42-generic"}, "conditions": [{"type": "Ready", "status": "False"}]}}`)
	c.fails(migrate, `no backend "tencent-vpc"`, "SubnetLength", "delegate: mtu", "not Ready: node1", "node1 (vxlan)", "kernels before 6.1", "the fast path starts off", "nothing was changed")
	if c.daemonSet().Generation != 1 || node.starts != 1 || strings.Contains(c.kubectl("get", "clusterroles,configmaps", "--all-namespaces", "--output=name"), "twill") {
		t.Error("a check changed the cluster")
	}

	c.kubectl("patch", "--namespace="+namespace, "daemonset/"+daemonSet, "--type=json", "--patch",
		`[{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--ip-mask"}]`)
	c.fails(migrate, "unknown flag: --ip-mask", "--ip-masq")
}

func TestGoingBackByHand(t *testing.T) {
	eachFlannel(t, setup{}, func(c *cluster) {
		nodes := c.addNodes(2)
		a, b := nodes[0].addPod(), nodes[1].addPod()
		flannel := c.daemonSet()
		// As after `helm upgrade`: twill's own conflist, and nothing saved.
		c.configure("cni-conf.json", install.DefaultConflist)
		c.succeeds(migrate)
		c.kubectl("delete", "validatingadmissionpolicybinding/twill-own-lease")
		if plan := c.succeeds(installing + " --dry-run"); strings.Contains(plan, "Admission") || strings.Contains(plan, "save Flannel") {
			c.Error("an upgrade would do more than upgrade")
		}
		c.kubectl("delete", "--namespace="+namespace, "configmap/twill-migration")
		c.succeeds(migrate, "already runs twill")
		c.fails("migrate --back", "is not saved")

		c.Log("the way back by hand, with a pod whose host port is twill's")
		served := nodes[0].addPod(8080)
		c.kubectl("patch", "--namespace="+namespace, "daemonset/"+daemonSet, "--type=json", "--patch", c.replaceTemplate(flannel.Spec.Template))
		c.withoutLoss(a, b, func() {
			c.succeeds("migrate --back --image "+twillImage, "kept the host ports or ipMasq that twill set up for default/"+served.Name)
		})
		c.Outside.WaitDial("tcp", nodes[0].hostPort(8080))
		c.removes(served)
		if table, _ := nodes[0].Exec("nft", "list", "table", "inet", "twill_cni"); strings.Contains(table, "8080") {
			c.Errorf("the host port outlived its pod:\n%s", table)
		}
		c.succeeds("migrate --back --image " + twillImage)
		if left := nodes[0].traces(); left != "" {
			c.Errorf("left on %s:\n%s", nodes[0], left)
		}
	})
}

func (c *cluster) replaceTemplate(template corev1.PodTemplateSpec) string {
	text, err := json.Marshal(template)
	c.must(err)
	return fmt.Sprintf(`[{"op": "replace", "path": "/spec/template", "value": %s}]`, text)
}
