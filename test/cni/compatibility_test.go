package cni_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"twill/internal/lab"
)

func portmapWith(keys string) string {
	return `{"type": "portmap", "capabilities": {"portMappings": true}, ` + keys + `}`
}

func TestFirewallKeysOfTheReferencePlugins(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	neighbour := n.addPod()
	for i, keys := range []string{`"externalSetMarkChain": "KUBE-MARK-MASQ"`, `"markMasqBit": 0`, `"markMasqBit": 31`, `"backend": "iptables"`} {
		n.use(`{"type": "flannel", "delegate": {"isDefaultGateway": true, "ipMasq": true, "ipMasqBackend": "iptables"}}`, portmapWith(keys))
		p := n.addPod(hostPort(8080 + i)...)
		for earlier := range i + 1 {
			wantEqual(t, keys+": a neighbour's source", neighbour.WaitDial("tcp", at(n.IPs[0], 8080+earlier)).String(), "10.244.1.1")
		}
		wantEqual(t, "the pod's source outside", p.WaitDial("tcp", outside.Echo(lab.IPv4)), n.IPs[0])
		must(t, p.check())
	}
}

func TestMarkMasqBitLeavesTheDefaultBitToOthers(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	n.Sh("nft 'table inet other { chain mark_all { type filter hook prerouting priority -150; meta mark set 0x2000; }; }'")
	n.use(flannelAlone, portmapWith(`"markMasqBit": 5`))
	n.addPod(hostPort(8080)...)
	n.WaitDial("tcp", localhost(8080))
	wantEqual(t, "the source from outside", outside.WaitDial("tcp", at(n.IPs[0], 8080)), outside.IPs[0])
}

func TestNullInTheDelegateIsAsIfAbsent(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(`{"type": "flannel", "delegate": {"mtu": null, "isGateway": null, "type": null, "ipam": null}, "ipam": {"type": null, "routes": null}}`)
	p := n.addPod()
	wantEqual(t, "the MTU", linkOf(t, p.Host, "eth0").MTU, 1430)
	n.WaitDial("tcp", p.Echo(lab.IPv4))
}

func TestPodStartsWithTheLoopbackDevicesMTU(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, strings.Replace(dualStackEnv, "1430", "65536", 1))
	p := n.addPod()
	wantEqual(t, "the MTU", linkOf(t, p.Host, "eth0").MTU, 65535)
	n.WaitDial("tcp", p.Echo(lab.IPv4))
}

// againstReference runs a test with twill's plugins, and with upstream's where they are at hand.
func againstReference(t *testing.T, test func(*testing.T, *node), names ...string) {
	t.Helper()
	t.Run("twill", func(t *testing.T) { t.Parallel(); test(t, newNode(t)) })
	if lab.HasFlannel() {
		t.Run("reference", func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			n.useFlannel(names...)
			test(t, n)
		})
	}
}

func TestLaterInterfacesRouteComesFirst(t *testing.T) {
	t.Parallel()
	againstReference(t, func(t *testing.T, n *node) {
		t.Helper()
		p := n.addPod()
		n.use(bridgeWith(`"isGateway": true, "ipam": {"type": "host-local", "subnet": "10.9.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}`))
		must(t, p.withInterface("net1").add())
		wantText(t, p.Sh("ip route get 192.0.2.1"), "via 10.9.0.1 dev net1")
	}, "bridge", "host-local")
}

func TestExistingBridgeKeepsItsMAC(t *testing.T) {
	t.Parallel()
	const withPort = "ip link add nic address fa:00:00:00:00:01 master br0 up type veth peer name wire; ip link set wire up; ip link set br0 up"
	for _, test := range []struct{ prepare, keys string }{
		{"true", `"isGateway": true, ` + bothRanges}, {"ip link set br0 up", `"ipam": {}`}, {withPort, `"ipam": {}`},
	} {
		n := newNode(t)
		n.Sh("ip link add br0 type bridge; %s", test.prepare)
		before := linkOf(t, n.Host, "br0").HardwareAddr.String()
		n.use(bridgeWith(test.keys))
		pods := []*pod{n.newPod(), n.newPod(), n.newPod()}
		concurrently(t, len(pods), func(i int) error { return pods[i].add() })
		wantEqual(t, "the MAC", linkOf(t, n.Host, "br0").HardwareAddr.String(), before)
		wantEqual(t, "the MAC in the result", pods[0].result.Interfaces[0].Mac, before)
	}
}

func TestCallsEndAsWithTheReference(t *testing.T) {
	t.Parallel()
	const (
		tuning    = `{"cniVersion": "1.0.0", "name": "a", "prevResult": {"cniVersion": "1.0.0"}, %s}`
		twoRanges = `{"cniVersion": %q, "name": "a", "ipam": {"ranges": [[{"subnet": "10.8.0.0/24"}], [{"subnet": %q}]]}}`
	)
	againstReference(t, func(t *testing.T, n *node) {
		t.Helper()
		for _, test := range []struct {
			plugin, config string
			works          bool
		}{
			{"tuning", fmt.Sprintf(tuning, `"sysctl": {"net.core.somaxconn": "500"}`), true},
			{"tuning", fmt.Sprintf(tuning, `"sysctl": {"net/core.somaxconn": "500"}`), true},
			{"tuning", fmt.Sprintf(tuning, `"sysctl": null, "promisc": false`), true},
			{"tuning", fmt.Sprintf(tuning, `"sysctl": {"net.core.somaxconn": "500", "net.core.somaxconn": "600"}`), false},
			{"tuning", fmt.Sprintf(tuning, `"mtu": 1400`), false},
			{"host-local", fmt.Sprintf(twoRanges, "0.2.0", "10.9.0.0/24"), false},
			{"host-local", fmt.Sprintf(twoRanges, "", "10.9.0.0/24"), false},
			{"host-local", fmt.Sprintf(twoRanges, "0.2.0", "fd09::/64"), true},
			{"host-local", fmt.Sprintf(twoRanges, "0.3.0", "10.9.0.0/24"), true},
			{"host-local", `{"cniVersion": "1.0.0", "name": "a", "ipam": {"subnet": "10.7.0.0/24", "gateway": "", "rangeStart": "", "routes": null}}`, true},
			{"bridge", `{"cniVersion": "1.0.0", "name": "a", "bridge": "br0", "mtu": null, "ipam": null, "dns": null, "args": null}`, true},
		} {
			p := n.newPod()
			if _, err := p.call(test.plugin, "ADD", test.config); (err == nil) != test.works {
				t.Errorf("ADD of %s with %s: got %v", test.plugin, test.config, err)
			}
		}
	}, "tuning", "host-local", "bridge")
}

func TestCheckCostsNoWorkingPod(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(`{"type": "flannel", "capabilities": {"portMappings": true}}`)
	p := n.addPod(hostPort(8080)...)
	p.Sh("ip address flush eth0; ip link add br0 type bridge; ip link set eth0 address %s master br0", someMAC)
	n.Sh("nft flush ruleset; rm -r %s", addressDir)
	must(t, p.check())
	wantText(t, n.log.String(), "differs from its ADD", someMAC)

	n.Sh("ip link set %s nomaster", p.veth())
	wantError(t, p.check(), types.ErrInternal)
}

func TestHostPortTakesNoServicesAddress(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack})
	n := c.AddNode()
	n.AddPod(withHostPort(443))
	client := n.AddPod()
	// Any link of this name makes the addresses local, as kube-proxy's does. Nothing serves them.
	n.Sh("ip link add kube-ipvs0 type bridge; ip address add 10.96.0.1 dev kube-ipvs0; ip address add fd96::1 dev kube-ipvs0 nodad")
	n.Sh("ip address add %s/32 dev kube-ipvs0; ip address add 192.168.50.99/24 dev eth0; ip link set kube-ipvs0 up", n.IPs[0])
	lab.Eventually(t, func() error {
		_, err := n.Exec("nft", "get", "element", "inet", "twill_cni", "node_addresses4", "{ 192.168.50.99 }")
		return err
	})
	wantNoText(t, n.Agent.Log(), "host ports")

	// A Service and a host port that come while no agent runs are safe too.
	n.Agent.Stop()
	bound := withHostPort(444)
	bound.Ports[0].HostIP = "10.96.0.1"
	n.AddPod(bound)
	n.Sh("ip address add 10.96.0.2 dev kube-ipvs0")
	n.WaitDial("tcp", localhost(443))
	for _, from := range []*lab.Host{n.Host, client.Host} {
		for _, own := range append(n.IPs, addr("192.168.50.99")) {
			from.WaitDial("tcp", at(own, 443))
		}
		for _, service := range []string{"10.96.0.1", "10.96.0.2", "fd96::1"} {
			from.WaitDial("tcp", at(addr(service), lab.EchoPort))
			wantNoAnswer(t, from, "tcp", at(addr(service), 443))
			wantNoAnswer(t, from, "tcp", at(addr(service), 444))
		}
	}
}
