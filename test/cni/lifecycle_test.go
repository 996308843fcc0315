package cni_test

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
)

func TestDelAlwaysSucceeds(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*testing.T, *pod){
		"twice":                       func(t *testing.T, p *pod) { must(t, p.del()) },
		"after the namespace is gone": func(_ *testing.T, p *pod) { p.vanish() },
		"with no namespace named":     func(_ *testing.T, p *pod) { p.NetNS = "" },
		"with a file for a namespace": func(_ *testing.T, p *pod) { p.NetNS = lab.SubnetEnvPath },
		"without subnet.env":          func(_ *testing.T, p *pod) { p.node.Run("rm", lab.SubnetEnvPath) },
		"without the saved config":    func(_ *testing.T, p *pod) { p.node.Run("rm", "-r", savedDir, lab.SubnetEnvPath) },
		"without the bridge":          func(_ *testing.T, p *pod) { p.node.Run("ip", "link", "del", "cni0") },
		"under another conflist":      func(_ *testing.T, p *pod) { p.node.use(`{"type": "flannel", "delegate": {"type": "absent"}}`) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			p := n.addPod(hostPort(8080)...)
			prepare(t, p)
			must(t, p.del())
			n.wantClean()
		})
	}
}

func TestRepeatedAddLeavesThePodAlone(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	p := n.addPod(hostPort(8080)...)
	wantError(t, p.add(), types.ErrInvalidEnvironmentVariables, "already has an interface eth0")
	twin := n.newPod()
	twin.ContainerID = p.ContainerID
	wantError(t, twin.add(), types.ErrInternal, "already attached")

	// Nor does the DEL that follows another network's failure to take the name.
	const other = `{"cniVersion": "1.0.0", "name": "other", "type": "flannel"}`
	_, err := p.call("flannel", "ADD", other)
	wantError(t, err, types.ErrInvalidEnvironmentVariables)
	_, err = p.call("flannel", "DEL", other)
	must(t, err)

	must(t, p.check())
	n.WaitDial("tcp", localhost(8080))
}

func TestManyAddsAtOnceOnAFreshNode(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	pods := make([]*pod, 110)
	for i := range pods {
		if i%4 == 0 {
			pods[i] = n.newPod(hostPort(8000 + i)...)
		} else {
			pods[i] = n.newPod()
		}
	}
	concurrently(t, len(pods), func(i int) error { return pods[i].add() })
	owners := map[netip.Addr]*pod{}
	for i, p := range pods {
		for _, addr := range p.IPs {
			if owners[addr] != nil {
				t.Errorf("%s and %s both have %s", p, owners[addr], addr)
			}
			owners[addr] = p
		}
		if i%4 == 0 {
			n.WaitDial("tcp", localhost(8000+i))
		}
	}
	wantEqual(t, "the number of addresses", len(owners), 2*len(pods))
	lab.Reach(t, pods[0].Host, pods[109].Host)
	concurrently(t, len(pods), func(i int) error { return pods[i].del() })
	n.wantClean()
	wantEqual(t, "the bridge's MTU", linkOf(t, n.Host, "cni0").MTU, 1430)
}

func TestEachInterfaceHasItsOwnState(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	first := n.addPod()
	second, third := first.withInterface("eth1"), first.withInterface("eth10")
	must(t, second.add())
	must(t, third.add())

	for range 2 {
		must(t, third.del())
		must(t, first.del())
		must(t, second.check())
	}
	wantNoText(t, second.Sh("ip link"), "eth0", "eth10")
	n.WaitDial("tcp", netip.AddrPortFrom(second.addresses()[0], lab.EchoPort))
	must(t, second.del())
	n.wantClean()
}

func TestAddressesOfVanishedPodsAreReclaimed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	live, unlisted, unplugged, gone1, gone2 := n.addPod(), n.addPod(), n.addPod(), n.addPod(hostPort(8080)...), n.addPod()
	// One pod lives on without its namespace's path, and one without its interface.
	holder, err := os.Open(unlisted.Path())
	must(t, err)
	defer holder.Close()
	unlisted.Close()
	unplugged.Run("ip", "link", "del", "eth0")
	gone1.vanish()
	gone2.vanish()

	next1, next2 := n.addPod(), n.addPod()
	wantEqual(t, "the reused addresses", fmt.Sprint(next1.IPs, next2.IPs), fmt.Sprint(gone1.IPs, gone2.IPs))
	wantNoAnswer(t, n.Host, "tcp", localhost(8080))
	wantError(t, n.newPod().add(), types.ErrInternal, "no IP addresses available", addressDir)

	// A DEL that comes late frees nothing of the address's new owner.
	must(t, gone2.del())
	must(t, next2.check())
	for _, p := range []*pod{live, unlisted, unplugged, next1, next2} {
		must(t, p.del())
	}
	n.wantClean()
}

func TestAddressesAreReclaimedAfterAReboot(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	fill := func() {
		for range 5 {
			n.addPod()
		}
		wantError(t, n.newPod().add(), types.ErrInternal, "no IP addresses available")
	}
	fill()
	n.reboot()
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	fill()
	wantEqual(t, "the number of saved configurations", len(n.files(savedDir)), 5)
}

func TestAddressesThatTheReferencePluginLeakedAreReclaimed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	n.useReference("bridge", "host-local")
	n.use(`{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.244.1.0/29"}}`)
	n.version = "1.0.0"
	live, machine, gone := n.addPod(), n.addPod(), n.addPod()
	n.WriteFile(addressDir+"/10.244.1.5", "reserved")
	n.use(flannelAlone)
	n.addPod()
	gone.vanish()

	// A pod that shows no address, as one with a virtual machine does, may have any of them.
	machine.Sh("ip address flush eth0")
	wantError(t, n.newPod().add(), types.ErrInternal, "no IP addresses available")
	machine.Sh("ip address add %s/29 dev eth0", machine.IPs[0])

	next := n.addPod()
	wantEqual(t, "the reused address", next.IPs[0], gone.IPs[0])
	wantError(t, n.newPod().add(), types.ErrInternal, "no IP addresses available")
	lab.Reach(t, next.Host, live.Host)
}

func TestLivePodOnAnotherBridgeKeepsItsAddress(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	n.useReference("bridge", "host-local")
	n.use(bridgeWith(`"ipam": {"type": "host-local", "subnet": "10.244.1.0/29"}`))
	n.version = referenceVersion
	n.addPod()
	n.use(flannelAlone)
	for range 4 {
		n.addPod()
	}
	wantError(t, n.newPod().add(), types.ErrInternal, "no IP addresses available")
}

func TestNeighboursLearnOfAReusedAddress(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(`{"type": "flannel", "capabilities": {"ips": true}}`)
	neighbour, old := n.addPod(), n.addPod()
	for _, host := range []*lab.Host{neighbour.Host, n.Host} {
		for _, addr := range old.IPs {
			host.WaitDial("tcp", netip.AddrPortFrom(addr, lab.EchoPort))
		}
	}
	must(t, old.del())
	next := n.newPod()
	next.CapabilityArgs["ips"] = old.IPs
	must(t, next.add())

	// With no traffic, only an announcement can change an entry's MAC.
	mac := linkOf(t, next.Host, "eth0").HardwareAddr.String()
	for _, host := range []*lab.Host{neighbour.Host, n.Host} {
		waitForNeighbours(t, host, mac, next.IPs)
	}
}

func waitForNeighbours(t *testing.T, host *lab.Host, mac string, addrs []netip.Addr) {
	t.Helper()
	lab.Eventually(t, func() error {
		entries, err := host.Netlink().NeighList(0, netlink.FAMILY_ALL)
		known := map[netip.Addr]string{}
		for _, entry := range entries {
			known[kernel.Addr(entry.IP)] = entry.HardwareAddr.String()
		}
		for _, addr := range addrs {
			if known[addr] != mac {
				return fmt.Errorf("%s has %s at %q, not %s", host, addr, known[addr], mac)
			}
		}
		return err
	})
}

func TestBridgeKeepsItsMACAndMTU(t *testing.T) {
	t.Parallel()
	for _, mtu := range []string{"1430", "1500", "8950"} {
		n := newNode(t)
		n.WriteFile(lab.SubnetEnvPath, strings.Replace(dualStackEnv, "1430", mtu, 1))
		p := n.addPod()
		want := p.result.Interfaces[0].Mac + " " + mtu
		state := func() string {
			bridge := linkOf(t, n.Host, "cni0")
			return fmt.Sprint(bridge.HardwareAddr, " ", bridge.MTU)
		}
		n.Sh("ip link add low address 00:00:00:00:00:01 mtu 1300 master cni0 type veth peer name low1")
		wantEqual(t, "the bridge, with a port of lower MAC and MTU", state(), want)
		n.Sh("ip link del low")
		must(t, p.del())
		wantEqual(t, "the bridge, with no ports", state(), want)
	}
}

func TestNewPodsFollowSubnetEnv(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	old := n.addPod()
	n.WriteFile(lab.SubnetEnvPath, strings.NewReplacer("244.1.1", "244.9.1", "0:1::1", "0:9::1", "1430", "1380").Replace(dualStackEnv))
	p := n.addPod()
	wantEqual(t, "the addresses", fmt.Sprint(p.IPs), "[10.244.9.2 fd00:244:0:9::2]")
	wantEqual(t, "the MTUs", [2]int{linkOf(t, n.Host, "cni0").MTU, linkOf(t, p.Host, "eth0").MTU}, [2]int{1380, 1380})
	wantNoText(t, n.Sh("ip address show cni0"), "10.244.1.1", "fd00:244:0:1::1")
	lab.Reach(t, p.Host, outside)
	must(t, old.del())
	must(t, p.del())
	n.wantClean()
}

func TestOperatorsBridgeKeepsItsAddressesAndMTU(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Sh("ip link add br0 type bridge; ip link set br0 mtu 9000; ip address add 192.168.7.2/24 dev br0; ip address add fd07::2/64 dev br0")
	n.use(`{"type": "flannel", "delegate": {"bridge": "br0"}}`)
	p := n.newPod()
	wantError(t, p.add(), types.ErrInvalidNetworkConfig, "forceAddress", "192.168.7.2/24")
	n.wantClean()

	n.Sh("ip address add 10.244.1.1/24 dev br0")
	must(t, p.add())
	wantText(t, n.Sh("ip address show br0"), "192.168.7.2/24", "fd07::2/64", "fd00:244:0:1::1/64", "mtu 9000")
}

func TestPortHasNoAddressOfItsOwn(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(bridgeWith(`"isGateway": true, ` + bothRanges))
	p := n.addPod()
	n.WaitDial("tcp", p.Echo(lab.IPv6))
	wantNoText(t, n.Sh("ip address show %s", p.veth()), "inet")
	wantEqual(t, "the port's MTU in the result", p.result.Interfaces[1].Mtu, 1500)
}

func TestPodsAskForRoutersOnlyWhereThereMayBeOne(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	own := n.addPod()
	n.use(`{"type": "flannel", "delegate": {"bridge": "br0", "isGateway": false}}`)
	shared := n.addPod()
	asked := func(p *pod) bool { return p.Sh("awk '/Icmp6OutRouterSolicits/ { print $2 }' /proc/net/snmp6") != "0\n" }
	lab.Eventually(t, func() error {
		if !asked(shared) {
			return fmt.Errorf("%s, on the operator's bridge, has not asked", shared)
		}
		return nil
	})
	wantEqual(t, "the pod on cni0 asked", asked(own), false)
	wantText(t, own.Sh("ip address show eth0"), "inet6 fe80:")
}
