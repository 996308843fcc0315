package cni_test

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"twill/internal/cnistate"
	"twill/internal/lab"
)

func TestPodGetsWhatSubnetEnvSays(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	a, b := n.newPod(), n.newPod()
	a.Args = [][2]string{{"K8S_POD_NAMESPACE", "shop"}, {"K8S_POD_NAME", "cart"}, {"K8S_POD_UID", "u-1"}}
	must(t, a.add())
	must(t, b.add())

	wantEqual(t, "the addresses", fmt.Sprint(a.IPs), "[10.244.1.2 fd00:244:0:1::2]")
	wantEqual(t, "the MTU", linkOf(t, a.Host, "eth0").MTU, 1430)
	wantText(t, a.Sh("ip route; ip -6 route"),
		"default via 10.244.1.1", "10.244.0.0/16 via 10.244.1.1", "default via fd00:244:0:1::1", "fd00:244::/48 via fd00:244:0:1::1")
	wantNoText(t, a.Sh("ip -6 address show scope global"), "tentative")
	lab.Reach(t, a.Host, b.Host)
	wantEqual(t, "the source", a.WaitDial("tcp", outside.Echo(lab.IPv6)), a.IP(lab.IPv6))
	wantEqual(t, "the log", n.log.String(), "")

	n.Must(func() error {
		record, _, err := cnistate.LoadAttachment(cnistate.ID{Network: "cbr0", Container: a.ContainerID, IfName: "eth0"})
		wantEqual(t, "the record", fmt.Sprint(record.Pod, record.HostVeth(), record.HostIndex, record.MAC, record.Addresses), fmt.Sprint(
			cnistate.Pod{Namespace: "shop", Name: "cart", UID: "u-1"}, a.veth(), linkOf(t, n.Host, a.veth()).Index,
			linkOf(t, a.Host, "eth0").HardwareAddr.String(), []string{"10.244.1.2/24", "fd00:244:0:1::2/64"}))
		return err
	})
	must(t, a.del())
	must(t, b.del())
	n.wantClean()
}

func TestEveryVersionOfTheSpecification(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(flannelAlone, portmapEntry)
	versions := []string{"0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}
	output, err := n.newPod().call("flannel", "VERSION", "")
	must(t, err)
	wantText(t, string(output), versions...)

	for _, n.version = range versions {
		p := n.addPod(hostPort(8080)...)
		wantEqual(t, n.version+": the number of addresses", len(p.IPs), 2)
		n.WaitDial("tcp", localhost(8080))
		if n.version >= "0.4.0" {
			must(t, p.check())
		}
		must(t, p.del())
		n.wantClean()
	}
}

func TestResultExtendsThePreviousOne(t *testing.T) {
	t.Parallel()
	p := newNode(t).newPod()
	config := `{"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel", "strictCheck": true, "prevResult": %s}`
	output, err := p.call("flannel", "ADD", fmt.Sprintf(config,
		`{"cniVersion": "1.0.0", "interfaces": [{"name": "net0", "sandbox": "x"}], "ips": [{"interface": 0, "address": "10.9.0.2/24"}]}`))
	must(t, err)
	must(t, json.Unmarshal(output, &p.result))
	var owners []string
	for _, ip := range p.result.IPs {
		owners = append(owners, p.result.Interfaces[*ip.Interface].Name)
	}
	wantEqual(t, "the addresses' interfaces", fmt.Sprint(owners), "[net0 eth0 eth0]")
	_, err = p.call("flannel", "CHECK", fmt.Sprintf(config, output))
	must(t, err)
}

func TestCheckNoticesDamage(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ inPod, onNode, want string }{
		{inPod: "ip address del 10.244.1.2/24 dev eth0", want: "lacks the address 10.244.1.2/24"},
		{inPod: "ip -6 route del default", want: "no route to ::/0"},
		{inPod: "ip route replace default via 10.244.1.9", want: "no route to 0.0.0.0/0 via 10.244.1.1"},
		{inPod: "ip link set eth0 address 02:00:00:00:00:07", want: "has the MAC 02:00:00:00:00:07"},
		{inPod: "ip link set eth0 down", want: "eth0 is down"},
		{onNode: "ip link set VETH nomaster", want: "not a port of bridge cni0"},
		{onNode: "bridge link set dev VETH hairpin off", want: "hairpin"},
		{onNode: "ip link set cni0 down", want: "cni0 is down"},
		{onNode: "ip address del 10.244.1.1/24 dev cni0", want: "cni0 lacks the address"},
		{onNode: "rm " + addressDir + "/10.244.1.2", want: "10.244.1.2 is not reserved"},
		{onNode: "nft delete element inet twill_cni ports6 '{ udp . 8080 }'", want: "host ports"},
		{onNode: "nft flush chain inet twill_cni prerouting", want: "chain prerouting"},
		{onNode: "nft flush ruleset", want: "twill_cni"},
	} {
		t.Run(test.inPod+test.onNode, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			p := n.addPod(hostPort(8080)...)
			must(t, p.check())
			if test.inPod != "" {
				p.Sh("%s", test.inPod)
			} else {
				n.Sh("%s", strings.ReplaceAll(test.onNode, "VETH", p.veth()))
			}
			wantError(t, p.check(), types.ErrInternal, test.want)
			must(t, p.del())
			n.wantClean()
		})
	}
}

func TestAddBeforeTheAgentHasWrittenSubnetEnv(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Must(func() error { return os.Remove(lab.SubnetEnvPath) })
	p := n.newPod()
	wantError(t, p.add(), types.ErrTryAgainLater, lab.SubnetEnvPath, "twill agent")
	wantError(t, n.status(), types.ErrPluginNotAvailable, "twill agent")
	must(t, p.del())
	n.wantClean()

	n.WriteFile(lab.SubnetEnvPath, "\uFEFF"+strings.ReplaceAll(dualStackEnv, "\n", "\r\n\r\n"))
	must(t, n.status())
	must(t, p.add())
}

func TestGCKeepsOnlyValidAttachments(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	live, stale, gone := n.addPod(hostPort(8080)...), n.addPod(hostPort(8081)...), n.addPod(hostPort(8082)...)
	must(t, live.withInterface("net1").withoutPorts().add())
	gone.vanish()
	other := n.newPod()
	const otherNetwork = `{"cniVersion": "1.1.0", "name": "other", "type": "bridge", "bridge": "br1", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.9.0.0/24"}}`
	_, err := other.call("bridge", "ADD", otherNetwork)
	must(t, err)

	must(t, n.gc(live))
	n.WaitDial("tcp", localhost(8080))
	wantNoAnswer(t, n.Host, "tcp", localhost(8081))
	wantNoText(t, stale.Sh("ip link"), "eth0")
	wantNoText(t, live.Sh("ip link"), "net1")
	wantText(t, other.Sh("ip address"), "10.9.0.2")

	_, err = other.call("bridge", "DEL", otherNetwork)
	must(t, err)
	must(t, live.del())
	n.wantClean()
}

func (p *pod) withoutPorts() *pod {
	p.CapabilityArgs = nil
	return p
}

func TestBadConfigurationIsRefusedByName(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	p := n.newPod()
	const previous = `"prevResult": {"cniVersion": "1.0.0"}`
	invalid, unsupported := types.ErrInvalidNetworkConfig, types.ErrUnsupportedField
	for _, test := range []struct {
		plugin, keys string
		code         uint
		want         string
	}{
		{"flannel", `"delegate": {"ipam": {}}`, invalid, "delegate.ipam"},
		{"flannel", `"delegate": {"type": 7}`, invalid, "delegate.type"},
		{"flannel", `"delegate": {"type": "absent"}`, invalid, `no plugin "absent"`},
		{"flannel", `"delegate": {"type": "../bin/bridge"}`, invalid, "not the name of a plugin"},
		{"flannel", `"delegate": {"mtu": "big"}`, types.ErrDecodingFailure, "mtu"},
		{"flannel", `"runtimeConfig": {"portMappings": [{"hostPort": 70000, "containerPort": 1}]}`, invalid, "hostPort"},
		{"flannel", `"runtimeConfig": {"portMappings": [{"hostPort": 1, "containerPort": 1, "protocol": "quic"}]}`, invalid, "quic"},
		{"flannel", `"runtimeConfig": {"portMappings": [{"hostPort": 1, "containerPort": 1, "hostIP": "node"}]}`, invalid, "hostIP"},
		{"flannel", `"prevResult": {"cniVersion": "1.0.0", "ips": [null]}`, types.ErrDecodingFailure, "prevResult"},
		{"bridge", `"ipMasqBackend": "pf"`, invalid, "ipMasqBackend"},
		{"bridge", `"hairpinMode": true, "promiscMode": true`, invalid, "promiscMode"},
		{"bridge", `"bridge": "lo"`, invalid, "lo exists"},
		{"bridge", `"bridge": "../all"`, invalid, "bridge"},
		{"bridge", `"vlan": 5000`, invalid, "vlan"},
		{"bridge", `"vlanTrunk": [{"minID": 7}]`, invalid, "vlanTrunk"},
		{"bridge", `"runtimeConfig": {"mac": "ff:ff:ff:ff:ff:ff"}`, invalid, "mac"},
		{"bridge", `"ipam": {"type": "host-local", "subnet": "10.1.0.1/24"}`, invalid, "write 10.1.0.0/24"},
		{"bridge", `"ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "10.2.0.0/16", "gw": "10.3.0.1"}]}`, types.ErrInternal, "10.2.0.0/16"},
		{"host-local", `"ipam": {}`, invalid, `"subnet" or "ranges"`},
		{"macvlan", `"mode": "brige"`, invalid, "mode"},
		{"macvlan", `"master": "eth7"`, invalid, "eth7"},
		{"portmap", `"snat": true`, invalid, "prevResult"},
		{"portmap", previous + `, "conditionsV4": ["-s", "10.0.0.1"]`, unsupported, "conditionsV4"},
		{"portmap", previous + `, "conditionsV6": ["-s", "fd00::1"]`, unsupported, "conditionsV6"},
		{"portmap", previous + `, "markMasqBit": 32`, invalid, "markMasqBit"},
		{"portmap", previous + `, "backend": "pf"`, invalid, "backend"},
		{"tuning", previous + `, "sysctl": {"kernel.twill_test": "1"}`, invalid, "kernel.twill_test"},
		{"tuning", previous + `, "sysctl": {"net/../kernel/twill_test": "1"}`, invalid, "not under net"},
	} {
		config := fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "cbr0", "type": %q, %s}`, test.plugin, test.keys)
		_, err := p.call(test.plugin, "ADD", config)
		wantError(t, err, test.code, test.want)
		n.wantClean()
		if _, err := p.call(test.plugin, "DEL", config); err != nil {
			t.Errorf("DEL after %s: %v", config, err)
		}
	}
}

func TestNamesCannotLeaveTheStateFolder(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	for _, test := range []struct{ network, container, ifName string }{
		{"../up", "c", "eth0"}, {"..", "c", "eth0"}, {".twill", "c", "eth0"},
		{"cbr0", "../up", "eth0"}, {"cbr0", "a/b", "eth0"}, {"cbr0", "a\nb", "eth0"},
		{"cbr0", "c", "../up"}, {"cbr0", "c", ".."},
	} {
		p := n.newPod()
		p.ContainerID, p.IfName = test.container, test.ifName
		for _, plugin := range []string{"flannel", "host-local"} {
			config := fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "ipam": {"subnet": "10.1.0.0/24"}}`, test.network)
			for _, command := range []string{"ADD", "DEL"} {
				if _, err := p.call(plugin, command, config); err == nil {
					t.Errorf("%s of %s accepts %q", command, plugin, test)
				}
			}
		}
	}
	if files := n.files("/var/lib"); len(files) > 0 {
		t.Errorf("wrote %q", files)
	}
}

func TestNodesOwnNamespaceIsRefused(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	p := n.newPod()
	p.NetNS = n.Path()
	wantError(t, p.add(), types.ErrInvalidNetNS, "node's own")
	wantError(t, p.del(), types.ErrInvalidNetNS, "node's own")
	lab.Reach(t, outside, n.Host)
}

func TestMisspeltKeysWarnAndWork(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	// This is what a runtime makes of a conflist that says "version".
	n.version = ""
	n.use(`{"type": "flannel", "delegate": {"harpinMode": true, "IsDefaultGateway": true}, "ipam": {"rotes": []}}`, portmapEntry)
	p := n.addPod(hostPort(8080)...)
	n.WaitDial("tcp", localhost(8080))
	wantText(t, n.log.String(), `"harpinMode"`, `"hairpinMode"`, `"ipam.rotes"`, `"routes"`, `"cniVersion"`, `"version"`)
	wantNoText(t, n.log.String(), "IsDefaultGateway")
	wantText(t, p.Sh("ip route"), "default via")
	must(t, p.del())
	n.wantClean()
}

func TestBadInvocationGetsTheSpecificationsCode(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	for _, test := range []struct {
		command, version, ifName string
		code                     uint
	}{
		{"ADD", "9.0.0", "eth0", types.ErrIncompatibleCNIVersion},
		{"CHECK", "0.3.1", "eth0", types.ErrIncompatibleCNIVersion},
		{"GC", "1.0.0", "eth0", types.ErrIncompatibleCNIVersion},
		{"STATUS", "1.0.0", "eth0", types.ErrIncompatibleCNIVersion},
		{"ADD", "1.0.0", "", types.ErrInvalidEnvironmentVariables},
		{"add", "1.0.0", "eth0", types.ErrInvalidEnvironmentVariables},
	} {
		_, err := n.newPod().withInterface(test.ifName).call("flannel", test.command, fmt.Sprintf(`{"cniVersion": %q, "name": "cbr0"}`, test.version))
		wantError(t, err, test.code)
	}
	n.wantClean()
}
