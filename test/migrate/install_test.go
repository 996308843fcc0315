package migrate_test

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"twill/internal/lab"
)

const (
	installing = "install --cluster --image " + twillImage
	newerImage = "localhost/twill:v0.2.0"
)

// settings lists the objects in which settings are kept, with their versions.
func (c *cluster) settings() string {
	return c.kubectl("get", "--namespace="+namespace, "daemonsets,configmaps,secrets", "--output=custom-columns=:metadata.name,:metadata.generation,:data")
}

func (c *cluster) setNodeInfo(k *kubelet, info string) {
	c.kubectl("patch", "node", k.Name, "--subresource=status", "--patch", `{"status": {"nodeInfo": `+info+`}}`)
}

func (c *cluster) netConfFlag(text string) string {
	path := c.TempDir() + "/net-conf.json"
	c.must(os.WriteFile(path, []byte(text), 0o600))
	return " --net-conf=" + path
}

func TestInstallOnANewClusterAndUpgradeIt(t *testing.T) {
	c := newCluster(t, setup{none: true, Options: lab.Options{Families: lab.DualStack}})
	nodes := c.addBareNodes(2)
	c.kubectl("delete", "--namespace="+namespace, "serviceaccount/flannel")
	c.kubectl("create", "configmap", "--namespace=kube-system", "kubeadm-config",
		fmt.Sprintf("--from-literal=ClusterConfiguration=networking: {podSubnet: '%s,%s'}", c.Network(lab.IPv4), c.Network(lab.IPv6)))
	c.kubectl("create", "secret", "docker-registry", "registry", "--docker-server=localhost", "--docker-username=u", "--docker-password=p")

	t.Log("mistakes and a dry run change nothing")
	before := c.settings()
	c.fails("install --cluster", "--image")
	c.fails("install --cluster --image https://localhost/Twill", "is not an image's name")
	c.fails("install --dry-run", "--dry-run goes with --cluster")
	c.fails(installing+" --distribution=k4s", "k0s, k3s")
	c.fails(installing+" --image-pull-secret=registry", "there is no Secret kube-flannel/registry")
	c.succeeds(installing+" --dry-run", "(generic), with 2 nodes", "10.244.0.0/16,fd00:244::/48, with the backend vxlan", "DaemonSet kube-flannel/kube-flannel-ds")
	if after := c.settings(); after != before {
		t.Fatalf("the cluster changed:\n%s", after)
	}

	c.succeeds(installing+" --image-pull-secret=default/registry", "[2/2] node2: twill is ready", "node2: a pod here exchanges data with one on node1")
	c.wantTwill(nodes, "enforce")
	c.kubectl("get", "--namespace="+namespace, "secret/"+c.daemonSet().Spec.Template.Spec.ImagePullSecrets[0].Name)
	a, b := nodes[0].addPod(), nodes[1].addPod()

	t.Log("an upgrade changes the image, and nothing else")
	c.kubectl("set", "env", "--namespace="+namespace, "daemonset/"+daemonSet, "--containers=kube-flannel", "FLANNELD_NETWORK_POLICY=audit", "FLANNELD_IFACE=eth0")
	c.configure("net-conf.json", strings.Replace(c.NetConf(), "{", `{"NoMasquerade": "192.0.2.0/24",`, 1))
	want, config := c.daemonSet().Spec, nodes[0].configMap("kube-flannel-cfg", false)
	pod := &want.Template
	pod.Annotations["twill/image"], pod.Spec.Containers[0].Image, pod.Spec.InitContainers[0].Image = newerImage, newerImage, newerImage
	upgrade := "install --cluster --image " + newerImage
	c.withoutLoss(a, b, func() {
		c.interrupts(upgrade, func() bool { return nodes[0].starts == 2 })
		c.succeeds(upgrade, "[2/2] node2: twill is ready", "pods reach each other")
	})
	c.wantTwill(nodes, "audit")
	if diff := cmp.Diff(want, c.daemonSet().Spec) + cmp.Diff(config, nodes[0].configMap("kube-flannel-cfg", false)); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}

	t.Log("the test of traffic can fail")
	nodes[1].Sh("nft add table netdev small; nft add chain netdev small in '{ type filter hook ingress device eth0 priority 0; }'")
	nodes[1].Sh("nft add rule netdev small in udp dport 8472 meta length gt 1000 drop")
	c.fails("install --cluster", "stopped at node2", "check the MTU")
}

// The ConfigMap names a new backend too, as when one needs another image.
func TestInstallUpgradesTheRelease(t *testing.T) {
	c := newCluster(t, setup{released: true})
	netConf := `{"Network": "10.244.0.0/16", "NoMasquerade": "192.0.2.0/24", "Backend": {"Type": "vxlan"}}`
	c.configure("net-conf.json", netConf)
	c.kubectl("set", "env", "--namespace="+namespace, "daemonset/"+daemonSet, "--containers=kube-flannel", "FLANNELD_NETWORK_POLICY=audit")
	nodes := c.addNodes(2)
	a, b := nodes[0].addPod(8080), nodes[1].addPod()
	netConf = strings.Replace(netConf, "vxlan", "host-gw", 1)
	c.configure("net-conf.json", netConf)
	c.withoutLoss(a, b, func() {
		c.succeeds(installing+" --skip-traffic-test", "change to the backend host-gw", "[2/2] node2: twill is ready")
		c.until(func() error {
			if route := nodes[0].Sh("ip route get %s", b.IP(lab.IPv4)); !strings.Contains(route, "dev eth0") {
				return fmt.Errorf("the route is %s", route)
			}
			return nil
		})
	})
	c.wantTwill(nodes, "audit")
	c.Outside.WaitDial("tcp", nodes[0].hostPort(8080))
	if got := nodes[0].configMap("kube-flannel-cfg", false)["net-conf.json"]; got != netConf {
		t.Errorf("net-conf.json is %s", got)
	}
	if has := c.daemonSet().Spec.Template.Spec.Containers[0].SecurityContext.Capabilities.Add; !slices.Contains(has, "SYS_ADMIN") || !slices.Contains(has, "NET_BIND_SERVICE") {
		t.Errorf("the agent has only %s", has)
	}
}

func TestInstallTakesOverOrLeavesTheDaemonSetToItsManager(t *testing.T) {
	c := newCluster(t, setup{})
	nodes := c.addNodes(1)
	before := c.settings()
	for mark, want := range map[string]string{
		"meta.helm.sh/release-name=flannel":      "helm upgrade flannel deploy/chart --namespace kube-flannel --reset-then-reuse-values --set twill.image=" + twillImage,
		"meta.helm.sh/release-name=rke2-flannel": "cni: none",
		"argocd.argoproj.io/tracking-id=net":     `networkPolicy: "audit"`,
	} {
		c.kubectl("annotate", "--namespace="+namespace, "daemonset/"+daemonSet, mark)
		c.fails(installing+" --distribution=rke2", want, "nothing was changed")
		c.kubectl("annotate", "--namespace="+namespace, "daemonset/"+daemonSet, strings.Split(mark, "=")[0]+"-")
	}
	if after := c.settings(); after != before {
		t.Fatalf("the cluster changed:\n%s", after)
	}

	t.Log("the values keep what Flannel's add-on enforced")
	const addOn = `{"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": %s}}, "spec": {"template": {"spec": {"containers": [{"name": "kube-network-policies", %s}]}}}}`
	c.kubectl("patch", "--namespace="+namespace, "daemonset/"+daemonSet, "--patch", fmt.Sprintf(addOn, `"net"`, `"image": "add-on"`))
	c.fails(installing, `networkPolicy: "enforce"`, "podToNode: allow")
	c.kubectl("patch", "--namespace="+namespace, "daemonset/"+daemonSet, "--patch", fmt.Sprintf(addOn, "null", `"$patch": "delete"`))

	t.Log("Talos's DaemonSet installs only the conflist")
	c.setNodeInfo(nodes[0], `{"osImage": "Talos (v1.11.0)"}`)
	c.kubectl("patch", "--namespace="+namespace, "daemonset/"+daemonSet, "--type=json", "--patch", `[{"op": "remove", "path": "/spec/template/spec/initContainers/0"}]`)
	nodes[0].Sh("mount -o bind,ro /opt/cni/bin /opt/cni/bin")
	const inventory, other = "talos-bootstrap-manifests-inventory", "kube-system_coredns_apps_Deployment"
	c.kubectl("create", "configmap", "--namespace=kube-system", inventory, "--from-literal="+other+"=",
		"--from-literal=kube-flannel_kube-flannel-ds_apps_DaemonSet=", "--from-literal=kube-flannel_kube-flannel-cfg__ConfigMap=",
		"--from-literal=_flannel_rbac.authorization.k8s.io_ClusterRole=")
	c.succeeds(installing, "cluster.network.cni.name", "node1: twill is ready", "pods reach each other")
	if left := c.kubectl("get", "configmap", "--namespace=kube-system", inventory, "--output=jsonpath={.data}"); left != `{"`+other+`":""}` {
		t.Errorf("Talos may delete %s", left)
	}
	c.wantTwill(nodes, "audit")
	c.succeeds("migrate --back --dry-run", "to:       localhost/flannel")
}

func TestInstallRefusesBesideAnotherNetwork(t *testing.T) {
	c := newCluster(t, setup{none: true, Options: lab.Options{Networks: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")}}})
	node := c.addBareNodes(1)[0]
	c.fails(installing, "the cluster's pod network is unknown", "--net-conf")
	c.fails(installing+c.netConfFlag("\uFEFF{\"network\": \"10.2.0.0/16\"}\r\n"), "10.1.1.0/24 of node1 is outside the pod network 10.2.0.0/16")

	node.Patch(`{"metadata": {"labels": {"microk8s.io/cluster": "true"}}}`)
	c.succeeds(installing+" --dry-run", "(microk8s)", "network:  10.1.0.0/16")
	c.API.Apply(`# YAML
{apiVersion: apps/v1, kind: DaemonSet, metadata: {namespace: kube-system, name: calico-node}, spec: {
  selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: i}]}}}}`)
	c.fails(installing, "kube-system/calico-node runs a pod network", "cni.yaml", "nothing was changed")
}

func TestInstallOnMicroK8sSuitsFlannelsPluginToo(t *testing.T) {
	c := newCluster(t, setup{none: true, Options: lab.Options{Networks: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/16")}}})
	node := c.addBareNodes(1)[0]
	node.Sh("mount -t tmpfs none /var; mkdir -p /var/lib; ln -s /run /var/run")
	node.Patch(`{"metadata": {"labels": {"microk8s.io/cluster": "true"}}}`)
	command := installing + " --skip-traffic-test" + c.netConfFlag(`{"Backend": {"Type": "host-gw"}}`)
	c.succeeds(command, "(microk8s)", "node1: twill is ready")
	c.succeeds(command, "10.1.0.0/16, with the backend host-gw") // As after a run that stopped.
	c.fails(installing+c.netConfFlag("{}"), "another configuration")
	found := node.Sh("cd /var/snap/microk8s/current; test -x opt/cni/bin/flannel; cat args/cni-network/10-flannel.conflist")
	if !strings.Contains(found, `"portmap"`) {
		t.Errorf("after a refresh of the snap, pods would get no host ports from:\n%s", found)
	}
}

// kubeRouterRules are in the shape that k3s's policy controller leaves. They refuse all that is forwarded to 10.42.2.200.
const kubeRouterRules = `iptables-restore --noflush <<RULES
*filter
:KUBE-ROUTER-FORWARD - [0:0]
:KUBE-POD-FW-ABC - [0:0]
:KUBE-NWPLCY-DEFAULT - [0:0]
:KUBE-FIREWALL - [0:0]
-I FORWARD -m comment --comment "KUBE-ROUTER rule to explicitly ACCEPT traffic that comply to network policies" -m mark --mark 0x20000/0x20000 -j ACCEPT
-I FORWARD -m comment --comment "kube-router netpol - TEMCG2JMHZYE7H7T" -j KUBE-ROUTER-FORWARD
-A INPUT -j KUBE-FIREWALL
-A KUBE-ROUTER-FORWARD -d 10.42.2.200/32 -j KUBE-POD-FW-ABC
-A KUBE-POD-FW-ABC -j KUBE-NWPLCY-DEFAULT
-A KUBE-POD-FW-ABC -j REJECT
COMMIT
RULES`

const k3sConflist = `{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [
	{"type": "flannel", "delegate": {"hairpinMode": true, "forceAddress": true, "isDefaultGateway": true}},
	{"type": "portmap", "capabilities": {"portMappings": true}},
	{"type": "bandwidth", "capabilities": {"bandwidth": true}}]}`

func TestInstallTakesOverFromTheFlannelInsideK3s(t *testing.T) {
	c := newCluster(t, setup{none: true, Options: lab.Options{Networks: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")}}})
	nodes := c.addBareNodes(2)
	for _, k := range nodes {
		c.setNodeInfo(k, `{"kubeletVersion": "v1.34.1+k3s1"}`)
		k.agent = new(agent)
		k.playFlannel()
		k.routeAsFlannel()
		k.agent = nil
		k.Sh("cp %s /opt/cni/bin/flannel; ln -s %s/bandwidth /opt/cni/bin; %s", k.writeFlannelPlugin(), referenceDir, kubeRouterRules)
		k.WriteFile(lab.ConflistPath, k3sConflist)
	}
	nodes[0].Patch(`{"metadata": {"labels": {"node-role.kubernetes.io/control-plane": "true"}, "annotations": {"k3s.io/node-args": "[\"server\"]"}}}`)
	a, b, serviceLB := nodes[0].addPod(), nodes[1].addPod(), nodes[1].addPod(8080)
	limited := nodes[1].NewPod(lab.PodOptions{})
	limited.Runtime.CapabilityArgs["bandwidth"] = map[string]int{"egressRate": 8_000_000, "egressBurst": 800_000}
	c.must(limited.Add())
	// Without its Flannel, k3s looks in the usual folders, which are empty.
	restart := func(k *kubelet) {
		k.Sh("rm /opt/cni/bin/* /etc/cni/net.d/*")
		c.kubectl("patch", "node", k.Name, "--subresource=status", "--patch", `{"status": {"conditions": [{"type": "Ready", "status": "False",
			"message": "container runtime network not ready: NetworkReady=false reason:NetworkPluginNotReady message:Network plugin returns error: cni plugin not initialized"}]}}`)
	}

	c.withoutLoss(a, b, func() {
		first := c.launch(strings.Fields(installing)...)
		await := func(text string) {
			c.until(func() error {
				if !strings.Contains(first.Log(), text) {
					return fmt.Errorf("waiting for %q in:\n%s", text, first.Log())
				}
				return nil
			})
		}
		await("flannel-backend: none")
		if nodes[0].starts+nodes[1].starts > 0 {
			t.Fatal("twill started beside k3s's Flannel")
		}
		restart(nodes[0])
		await("[1/2] node1: twill is ready")
		first.Stop()
		t.Log(first.Log())
		if lab.Mesh(t, a, b); nodes[1].starts > 0 {
			t.Fatal("twill started on a node that has not restarted")
		}
		restart(nodes[1])
		c.succeeds("install --cluster", "node2: twill is ready", "pods reach each other", "FLANNELD_TUNNEL_FILTER=enforce")
	})
	c.wantTwill(nodes, "enforce")
	for _, k := range nodes {
		if left := k.Sh("iptables-save | grep -i kube"); left != ":KUBE-FIREWALL - [0:0]\n-A INPUT -j KUBE-FIREWALL\n" || k.Object().Labels["twill/k3s-takeover"] != "" {
			t.Errorf("%s has the labels %v, and the rules:\n%s", k, k.Object().Labels, left)
		}
	}
	c.Outside.WaitDial("tcp", nodes[1].hostPort(8080))
	c.removes(serviceLB)
	before := nodes[1].Sh("ip link show type ifb")
	if limited.Remove(); !strings.Contains(before, "bwp") || strings.Contains(nodes[1].Sh("ip link show type ifb"), "bwp") {
		t.Errorf("the device of an egress limit must last as long as its pod; before DEL:\n%s", before)
	}
	if rules := nodes[1].Sh("iptables-save"); strings.Contains(rules, "8080") {
		t.Errorf("the host port outlived its pod:\n%s", rules)
	}
	nodes[1].addPod(8080)
	c.Outside.WaitDial("tcp", nodes[1].hostPort(8080))
}

func TestK3sWireGuardNetworkIsClosedBeforeAnyRestart(t *testing.T) {
	c := newCluster(t, setup{none: true, Options: lab.Options{Networks: []netip.Prefix{netip.MustParsePrefix("10.42.0.0/16")}}})
	node := c.addBareNodes(1)[0]
	c.setNodeInfo(node, `{"kubeletVersion": "v1.34.1+k3s1"}`)
	node.Patch(`{"metadata": {"labels": {"node-role.kubernetes.io/control-plane": "true"},
		"annotations": {"k3s.io/node-args": "[\"server\"]", "flannel.alpha.coreos.com/backend-type": "wireguard"}}}`)
	c.fails(installing+c.netConfFlag(`{"Network": "10.42.0.0/16"}`), "the backend vxlan, but k3s runs wireguard")
	c.interrupts(installing, func() bool { return node.Object().Labels["twill/k3s-takeover"] != "" })
	if routes := node.Sh("ip route"); !strings.Contains(routes, "unreachable 10.42.0.0/16") {
		t.Errorf("once k3s stops, pods' traffic takes the default route:\n%s", routes)
	}
}
