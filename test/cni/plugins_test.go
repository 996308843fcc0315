package cni_test

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"twill/internal/lab"
)

const (
	bothRanges = `"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.9.0.0/24"}], [{"subnet": "fd09::/64"}]]}`
	someMAC    = "02:00:00:00:00:07"
)

func bridgeWith(keys string) string { return `{"type": "bridge", "bridge": "br0", ` + keys + `}` }

func TestBridgeAtLayerTwo(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(bridgeWith(`"mtu": 1400, "promiscMode": true, "ipam": {}, "capabilities": {"mac": true}, "dns": {"nameservers": ["10.9.0.10"]}`))
	a, b := n.newPod(), n.newPod()
	a.CapabilityArgs["mac"], b.Args = someMAC, [][2]string{{"MAC", "02:00:00:00:00:08"}}
	for i, p := range []*pod{a, b} {
		must(t, p.add())
		must(t, p.check())
		wantText(t, p.Sh("ip address add 10.9.0.%d/24 dev eth0; ip link", i+1), "mtu 1400", fmt.Sprint("02:00:00:00:00:0", 7+i))
	}
	wantEqual(t, "the result", fmt.Sprint(a.result.IPs, a.result.DNS.Nameservers), "[] [10.9.0.10]")
	wantText(t, n.Sh("ip link show br0"), "PROMISC", "mtu 1400")
	a.WaitDial("tcp", at(addr("10.9.0.2"), lab.EchoPort))

	n.use(bridgeWith(`"disableContainerInterface": true`))
	down := n.addPod()
	wantText(t, down.Sh("ip link show eth0"), "state DOWN")
	must(t, down.check())
}

func TestBridgeReplacesItsAddressOnlyIfForced(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Sh("ip link add br0 type bridge; ip address add 10.8.0.1/24 dev br0; ip address add fd08::1/64 dev br0")
	n.use(bridgeWith(`"isGateway": true, ` + bothRanges))
	p := n.newPod()
	wantError(t, p.add(), types.ErrInvalidNetworkConfig, "forceAddress", "10.8.0.1/24")
	n.wantClean()

	n.use(bridgeWith(`"isGateway": true, "forceAddress": true, ` + bothRanges))
	must(t, p.add())
	must(t, p.check())
	addresses := n.Sh("ip address show br0")
	wantText(t, addresses, "10.9.0.1/24", "fd09::1/64", "fd08::1/64")
	wantNoText(t, addresses, "10.8.0.1")
	wantNoText(t, p.Sh("ip route"), "default")
}

func TestBridgePortIsolation(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(bridgeWith(`"isGateway": true, "portIsolation": true, ` + bothRanges))
	a, b := n.addPod(), n.addPod()
	n.WaitDial("tcp", b.Echo(lab.IPv4))
	wantNoAnswer(t, a.Host, "tcp", b.Echo(lab.IPv4))
	must(t, a.check())
}

func TestBridgeMACSpoofCheck(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(bridgeWith(`"macspoofchk": true, ` + bothRanges))
	checked := n.addPod()
	n.use(bridgeWith(bothRanges))
	free := n.addPod()
	free.Sh("ip link set eth0 address 02:00:00:00:00:09")
	lab.Reach(t, checked.Host, free.Host)
	checked.Sh("ip link set eth0 address %s", someMAC)
	free.Sh("ip neighbour flush all")
	wantNoAnswer(t, checked.Host, "tcp", free.Echo(lab.IPv4))
	must(t, checked.del())
	must(t, free.del())
	n.wantClean()
}

func TestBridgeDetectsADuplicateIfAsked(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(bridgeWith(bothRanges))
	n.addPod().Sh("ip address add fd09::3/64 dev eth0 nodad")
	n.use(bridgeWith(`"enabledad": true, ` + bothRanges))
	p := n.newPod()
	// Probing starts at once, and goes on in case a busy machine loses the first.
	p.Sysctl("net/ipv6/conf/default/router_solicitation_delay", "0")
	p.Sysctl("net/ipv6/conf/default/dad_transmits", "8")
	wantError(t, p.add(), types.ErrInternal, "another machine on the link has the address fd09::3")
	p.Sysctl("net/ipv6/conf/default/dad_transmits", "1")
	must(t, p.add())
	wantNoText(t, p.Sh("ip address show scope global"), "tentative")
}

func TestHostLocalKeys(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile("/etc/pod-resolv.conf", "# comment\r\nnameserver 10.9.0.10\r\nsearch a.example b.example\r\noptions ndots:5\r\n")
	n.use(`{"type": "host-local", "capabilities": {"ips": true}, "ipam": {"type": "host-local", "dataDir": "/var/lib/addresses", "resolvConf": "/etc/pod-resolv.conf",
		"subnet": "10.9.0.0/24", "rangeStart": "10.9.0.10", "rangeEnd": "10.9.0.13", "gateway": "10.9.0.11", "routes": [{"dst": "0.0.0.0/0"}],
		"ranges": [[{"subnet": "fd09::/126"}, {"subnet": "fd09:1::/64"}]]}}`)
	first := n.addPod()
	result, err := json.Marshal(first.result)
	must(t, err)
	wantEqual(t, "the result", string(result), `{"cniVersion":"1.1.0",`+
		`"dns":{"nameservers":["10.9.0.10"],"options":["ndots:5"],"search":["a.example","b.example"]},`+
		`"ips":[{"address":"10.9.0.10/24","gateway":"10.9.0.11"},{"address":"fd09::2/126","gateway":"fd09::1"}],"routes":[{"dst":"0.0.0.0/0"}]}`)
	wantEqual(t, "the files", n.Sh("cd /var/lib/addresses/cbr0; ls -A | xargs; cat 10.9.0.10; echo; cat last_reserved_ip.1; echo ."),
		"10.9.0.10 fd09::2 last_reserved_ip.0 last_reserved_ip.1 lock\n"+first.ContainerID+"\r\neth0\nfd09::2.\n")
	must(t, first.check())
	wantError(t, first.add(), types.ErrInternal, "already has")

	// A freed address waits its turn.
	must(t, first.del())
	for _, want := range []string{"[10.9.0.12 fd09::3]", "[10.9.0.13 fd09:1::2]", "[10.9.0.10 fd09:1::3]"} {
		wantEqual(t, "the next addresses", fmt.Sprint(n.addPod().IPs), want)
	}
}

func TestHostLocalGivesARequestedAddress(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(`{"type": "host-local", "capabilities": {"ips": true}, "args": {"cni": {"ips": ["fd09::77"]}}, ` + bothRanges + `}`)
	p := n.newPod()
	p.Args = [][2]string{{"IP", "10.9.0.66"}}
	must(t, p.add())
	wantEqual(t, "the addresses", fmt.Sprint(p.IPs), "[10.9.0.66 fd09::77]")

	n.use(`{"type": "host-local", "capabilities": {"ips": true}, ` + bothRanges + `}`)
	other := n.newPod()
	for requested, want := range map[string]string{"fd09::77/64": "is taken", "10.9.0.1": "is the gateway", "10.8.0.2": "none of the ranges"} {
		other.CapabilityArgs["ips"] = []string{requested}
		wantText(t, fmt.Sprint(other.add()), want)
	}
	// With no link on the node to go by, a pod is gone once its namespace has no path and no process.
	// Holding the namespace keeps another test's from taking its number.
	holder, err := os.Open(p.Path())
	must(t, err)
	defer holder.Close()
	inside := p.Process("sleep", "600")
	inside.Launch()
	p.Close()
	other.CapabilityArgs["ips"] = []string{"10.9.0.66/24"}
	wantText(t, fmt.Sprint(other.add()), "is taken")
	inside.Kill()
	lab.Eventually(t, other.add)
	must(t, other.del())
	n.wantClean()
}

func TestMacvlanModes(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"bridge", "private", "vepa", "passthru"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			outside := n.connect()
			n.use(`{"type": "macvlan", "mode": "` + mode + `", "mtu": 1400, "ipam": {"type": "host-local", "subnet": "192.168.7.0/24", "rangeStart": "192.168.7.100"}}`)
			p := n.addPod()
			wantText(t, p.Sh("ip -d link show eth0"), "macvlan mode "+mode, "mtu 1400")
			lab.Reach(t, p.Host, outside)
			must(t, p.check())
			must(t, p.del())
			wantNoText(t, p.Sh("ip link"), "eth0")
			must(t, p.del())
			n.wantClean()
		})
	}
}

func TestMacvlanAnnouncesItsAddresses(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	for _, address := range []string{"192.168.7.100", "fd07::100"} {
		outside.Sh("ip neighbour add %s lladdr 02:00:00:00:00:01 dev eth0 nud stale", address)
	}
	n.use(`{"type": "macvlan", "master": "eth0", "mac": "` + someMAC + `", "ipam": {"type": "host-local", "ranges": [
		[{"subnet": "192.168.7.0/24", "rangeStart": "192.168.7.100"}], [{"subnet": "fd07::/64", "rangeStart": "fd07::100"}]]}}`)
	p := n.newPod()
	p.Sysctl("net/ipv6/conf/default/router_solicitation_delay", "0")
	must(t, p.add())
	waitForNeighbours(t, outside, someMAC, p.IPs)

	n.use(`{"type": "macvlan", "master": "eth0", "linkInContainer": true}`)
	inner := p.withInterface("net1")
	must(t, inner.add())
	must(t, inner.check())
}

func TestTuning(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	const tuning = `{"type": "tuning", "mac": "` + someMAC + `", "mtu": 1300, "promisc": true, "allmulti": true, "txQLen": 77,
		"sysctl": {"net.core.somaxconn": "500", "net.ipv4.ip_local_port_range": "20000 30000"}, "args": {"cni": {"sysctl": {"net.ipv4.conf.IFNAME.arp_filter": "1"}}}}`
	n.use(flannelAlone, tuning)
	p := n.newPod().withInterface("eth0.7")
	must(t, p.add())
	wantText(t, p.Sh("ip link; cd /proc/sys/net; grep -H . core/somaxconn ipv4/conf/eth0.7/arp_filter"),
		someMAC, "mtu 1300", "PROMISC", "ALLMULTI", "qlen 77", "somaxconn:500", "arp_filter:1")
	wantNoText(t, n.Sh("cat /proc/sys/net/core/somaxconn"), "500")
	wantText(t, n.Sh("cat /run/flannel/pods/*"), someMAC)
	must(t, p.check())
	p.Sysctl("net/core/somaxconn", "600")
	wantError(t, p.check(), types.ErrInternal, "net.core.somaxconn")

	n.use(tuning)
	must(t, p.del())
	wantNoText(t, p.Sh("ip link"), someMAC, "mtu 1300", "PROMISC", "ALLMULTI", "qlen 77")

	n.use(flannelAlone, tuning)
	n.addPod()
	n.WriteFile("/etc/cni/tuning/allowlist.conf", `^net\.ipv4\.`+"\n")
	wantError(t, n.newPod().add(), types.ErrInvalidNetworkConfig, "net.core.somaxconn", "allowlist.conf")
	must(t, n.gc())
	n.wantClean()
}

func TestLoopback(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(`{"type": "loopback"}`)
	p := n.newPod()
	p.Sh("ip link set lo down")
	must(t, p.add())
	wantEqual(t, "the addresses", fmt.Sprint(p.IPs), "[127.0.0.1 ::1]")
	p.WaitDial("tcp", localhost(lab.EchoPort))
	must(t, p.check())
	p.Sh("ip link set lo down")
	wantError(t, p.check(), types.ErrInternal, "lo is down")
	must(t, p.add())
	must(t, p.del())
	wantEqual(t, "lo is up", strings.Contains(p.Sh("ip link show lo"), "UP"), false)
}
