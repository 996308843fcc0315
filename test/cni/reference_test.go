package cni_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"twill/internal/lab"
)

// referenceVersion is the newest that Debian's plugins speak.
const referenceVersion = "1.0.0"

// flannelRenders is what Flannel's plugin gives the bridge under dualStackEnv, and saves for DEL.
const flannelRenders = `{"cniVersion":"1.0.0","hairpinMode":true,"ipMasq":%t,"ipam":{"ranges":[[{"subnet":"10.244.1.0/24"}],[{"subnet":"fd00:244:0:1::/64"}]],` +
	`"routes":[{"dst":"10.244.0.0/16"},{"dst":"fd00:244::/48"}],"type":"host-local"},"isDefaultGateway":true,"isGateway":true,"mtu":1430,"name":"cbr0","type":"bridge"}`

func TestChainWithTheReferenceBandwidthPlugin(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	n.useReference("bandwidth")
	n.use(flannelWithPorts, `{"type": "bandwidth", "ingressRate": 8000000, "ingressBurst": 800000}`)
	p := n.addPod(hostPort(8080)...)
	wantText(t, n.Sh("tc qdisc show dev %s", p.veth()), "tbf", "rate 8Mbit")
	n.WaitDial("tcp", localhost(8080))
	must(t, p.del())
	n.wantClean()
}

func TestDelegateToTheReferencePtp(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	n.useReference("ptp")
	n.use(`{"type": "flannel", "capabilities": {"portMappings": true}, "strictCheck": true, "delegate": {"type": "ptp"}}`)
	a, b := n.addPod(hostPort(8080)...), n.addPod()
	wantNoText(t, n.Sh("ip link"), "cni0")
	lab.Reach(t, a.Host, b.Host)
	n.WaitDial("tcp", localhost(8080))

	// CRI-O checks each pod as it starts.
	must(t, a.check())
	b.Sh("ip route del 10.244.0.0/16")
	wantError(t, b.check(), types.ErrInternal, "ptp", "10.244.0.0")
	must(t, a.del())
	must(t, b.del())
	n.wantClean()
}

func TestAddressesFromAnotherPlugin(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	n.useReference("static")
	n.link("theirs", referenceDir+"/static")
	n.use(bridgeWith(`"isDefaultGateway": true, "ipam": {"type": "theirs", "addresses": [{"address": "10.9.0.7/24"}]}`))
	p := n.addPod()
	wantText(t, p.Sh("ip route"), "default via 10.9.0.1")
	n.WaitDial("tcp", p.Echo(lab.IPv4))
	must(t, p.check())
	must(t, p.del())
	n.wantClean()
}

func TestStoreIsSharedWithTheReferenceHostLocal(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	n.useReference("host-local")
	n.link("ours", lab.Binary("twill-cni"))
	pods := make([]*pod, 24)
	for i := range pods {
		pods[i] = n.newPod()
	}
	// Twill's flannel has host-local inside, so the two kinds run side by side.
	call := func(i int, command string, reference bool) error {
		plugin, config := "ours", `{"cniVersion": "1.0.0", "name": "cbr0"}`
		if reference {
			plugin, config = "host-local", fmt.Sprintf(flannelRenders, false)
		}
		_, err := pods[i].call(plugin, command, config)
		return err
	}
	concurrently(t, len(pods), func(i int) error { return call(i, "ADD", i%2 == 0) })
	wantEqual(t, "the address files", n.Sh("cd %s; ls 10.* fd00* | wc -l; cat last_reserved_ip.0; echo", addressDir), "48\n10.244.1.25\n")
	concurrently(t, len(pods), func(i int) error { return call(i, "DEL", i%2 == 1) })
	wantEqual(t, "what is left", n.Sh("ls -A %s | xargs", addressDir), "last_reserved_ip.0 last_reserved_ip.1 lock\n")
}

// firewall returns the node's rules, from wherever the reference plugins may put them.
func (n *node) firewall() string {
	return n.Sh("iptables -t nat -S; ip6tables -t nat -S; nft list ruleset 2>/dev/null")
}

func TestPodFromBeforeTwillEndsWithItsRules(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	outside := n.connect()
	n.useReference("bridge", "host-local", "portmap")
	rendered := fmt.Sprintf(flannelRenders, true)
	n.use(strings.Replace(rendered, "{", `{"macspoofchk": true,`, 1), portmapEntry)
	old, other := n.newPod(hostPort(8080)...), n.newPod(hostPort(8081)...)
	for _, p := range []*pod{old, other} {
		p.Sysctl("net/ipv6/conf/default/dad_transmits", "0")
		must(t, p.add())
		n.WriteFile(savedDir+"/"+p.ContainerID, rendered)
	}
	wantOldPodsEnd(t, n, outside, old, other)
}

func TestPodFromFlannelEndsWithItsRules(t *testing.T) {
	t.Parallel()
	lab.NeedFlannel(t)
	for _, backend := range []string{"iptables", "nftables"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			n.version = referenceVersion
			outside := n.connect()
			n.useFlannel("flannel", "bridge", "host-local", "portmap")
			n.use(fmt.Sprintf(`{"type": "flannel", "delegate": {"isDefaultGateway": true, "ipMasq": true, "macspoofchk": true, "ipMasqBackend": %q}}`, backend),
				fmt.Sprintf(`{"type": "portmap", "capabilities": {"portMappings": true}, "backend": %q}`, backend))
			wantOldPodsEnd(t, n, outside, n.addPod(hostPort(8080)...), n.addPod(hostPort(8081)...))
		})
	}
}

func (n *node) useFlannel(names ...string) {
	n.t.Helper()
	for _, name := range names {
		n.link(name, lab.PeerBinary(name))
	}
}

// wantOldPodsEnd moves a node to twill's plugin and conflist, under two pods with ports 8080 and 8081.
func wantOldPodsEnd(t *testing.T, n *node, outside *lab.Host, old, other *pod) {
	t.Helper()
	n.useTwill("flannel")
	n.use(flannelWithPorts)
	fresh := n.addPod(hostPort(8082)...)
	lab.Reach(t, fresh.Host, old.Host)
	for _, address := range n.IPs {
		for number := 8080; number <= 8082; number++ {
			outside.WaitDial("tcp", at(address, number))
		}
	}
	must(t, old.check())

	wantText(t, n.firewall(), old.ContainerID)
	must(t, old.del())
	wantNoText(t, n.firewall(), old.ContainerID, old.IPs[0].String()+":", old.IPs[1].String()+"]")
	wantNoText(t, old.Sh("ip link"), "eth0")
	outside.WaitDial("tcp", at(n.IPs[0], 8081))

	// The other never gets its DEL.
	other.vanish()
	n.version = "1.1.0"
	must(t, n.gc())
	wantNoText(t, n.firewall(), other.ContainerID, "CNI-DN-")
	n.wantClean()
}

func TestReferencePortmapsPortEndsWithATwillPod(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	n.useReference("portmap")
	n.use(flannelAlone, portmapEntry)
	p := n.addPod(hostPort(8080)...)
	n.WaitDial("tcp", localhost(8080))
	n.use(flannelWithPorts)
	must(t, p.del())
	wantNoText(t, n.firewall(), "CNI-DN-")
	n.wantClean()
}

// Flannel's DEL hands the saved configuration to the plugin that it names, and then removes the file.
func TestSavedConfigurationDeletesThePodWithoutTwillsFlannel(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	n.useReference("bridge", "host-local")
	plain, mapped := n.addPod(), n.addPod(hostPort(8080)...)
	for p, plugin := range map[*pod]string{plain: "bridge", mapped: "twill-bridge"} {
		saved, err := n.ReadFile(savedDir + "/" + p.ContainerID)
		must(t, err)
		wantText(t, saved, `"type":"`+plugin+`"`)
		_, err = p.call(plugin, "DEL", saved)
		must(t, err)
	}
	wantPodsGone(t, n)
}

func TestFlannelDeletesTwillsPods(t *testing.T) {
	t.Parallel()
	lab.NeedFlannel(t)
	n := newNode(t)
	n.version = referenceVersion
	plain, mapped := n.addPod(), n.addPod(hostPort(8080)...)
	n.useFlannel("flannel", "bridge", "host-local", "portmap")
	n.use(flannelAlone, portmapEntry)
	must(t, plain.del())
	must(t, mapped.del())
	wantPodsGone(t, n)

	// What twill still has on record of the first pod goes with the next GC.
	n.useTwill("flannel")
	n.version = "1.1.0"
	n.use(flannelWithPorts)
	must(t, n.gc())
	n.wantClean()
}

func wantPodsGone(t *testing.T, n *node) {
	t.Helper()
	wantNoText(t, strings.Join(n.leftovers(), "\n"), "veth", "chain", addressDir, "/run/flannel/rules")
}
