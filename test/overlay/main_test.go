// Package overlay tests the VXLAN overlay end to end, with real traffic.
package overlay

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"twill/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// devices holds the tunnel's default names, and overhead its cost, by family.
var (
	devices  = [...]string{lab.IPv4: "flannel.1", lab.IPv6: "flannel-v6.1"}
	overhead = [...]int{lab.IPv4: 50, lab.IPv6: 70}
)

func want[V comparable](t *testing.T, what string, got, want V) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func vxlanOf(t *testing.T, n *lab.Node, name string) *netlink.Vxlan {
	t.Helper()
	link, err := n.Netlink().LinkByName(name)
	if err != nil {
		t.Fatalf("%s on %s: %v", name, n, err)
	}
	return link.(*netlink.Vxlan)
}

// wantSource checks whom a server takes a client for, over TCP and UDP.
func wantSource(t *testing.T, client *lab.Host, server netip.AddrPort, source netip.Addr) {
	t.Helper()
	for _, protocol := range lab.Protocols {
		want(t, fmt.Sprintf("the source of %s from %s to %s", protocol, client, server), client.WaitDial(protocol, server), source)
	}
}

// wantMTU checks that a pod has this MTU, and that packets of that size cross.
func wantMTU(t *testing.T, from, to *lab.Pod, mtu int) {
	t.Helper()
	want(t, "FLANNEL_MTU", from.Node.SubnetEnv()["FLANNEL_MTU"], strconv.Itoa(mtu))
	link, err := from.Netlink().LinkByName("eth0")
	if err != nil {
		t.Fatal(err)
	}
	want(t, "the pod's MTU", link.Attrs().MTU, mtu)
	for _, ip := range to.IPs {
		lab.Eventually(t, func() error { return from.Ping(ip, lab.PingOptions{Size: mtu, DontFragment: true}) })
		if err := from.Transfer(netip.AddrPortFrom(ip, lab.EchoPort), 1<<20); err != nil {
			t.Error(err)
		}
	}
}

// podsOn adds a pod to each node, and checks that all reach each other.
func podsOn(t *testing.T, nodes ...*lab.Node) (pods []*lab.Pod) {
	t.Helper()
	for _, n := range nodes {
		pods = append(pods, n.AddPod())
	}
	lab.Mesh(t, pods...)
	return pods
}

func lineWith(text string, words ...string) bool {
lines:
	for line := range strings.Lines(text) {
		for _, word := range words {
			if !strings.Contains(line, word) {
				continue lines
			}
		}
		return true
	}
	return false
}
