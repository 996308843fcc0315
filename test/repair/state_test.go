// Package repair_test breaks nodes and clusters in the ways that operators have
// seen, and checks with real traffic that twill mends them.
package repair_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/subnet"
)

func TestMain(m *testing.M) { lab.Main(m) }

const prefix = "flannel.alpha.coreos.com/"

// By family: the device, and the annotations that describe it.
var (
	devices    = [2]string{"flannel.1", "flannel-v6.1"}
	dataKeys   = [2]string{prefix + "backend-data", prefix + "backend-v6-data"}
	publicKeys = [2]string{prefix + "public-ip", prefix + "public-ipv6"}
)

// garbled labels a Node that agents should skip.
const garbled = "garbled"

// expectedState works out from the API alone, and with none of twill's planning,
// what a node's tunnel devices should hold.
func expectedState(c *lab.Cluster, self *lab.Node) ([]string, error) {
	nodes, err := c.Kube.CoreV1().Nodes().List(context.Background(), metav1.ListOptions{LabelSelector: "!" + garbled})
	if err != nil {
		return nil, err
	}
	var state []string
	for _, node := range nodes.Items {
		for _, text := range node.Spec.PodCIDRs {
			podCIDR := netip.MustParsePrefix(text)
			family, first := subnet.FamilyOf(podCIDR.Addr()), podCIDR.Addr()
			var data struct{ VtepMAC string }
			if err := json.Unmarshal([]byte(node.Annotations[dataKeys[family]]), &data); err != nil {
				return nil, fmt.Errorf("%s has not published its lease: %w", node.Name, err)
			}
			device := devices[family]
			if node.Name == self.Name {
				mtu := 1500 - family.HeaderLen() - 30
				state = append(state, fmt.Sprint(device, " up ", data.VtepMAC, " mtu ", mtu), fmt.Sprint(device, " address ", subnet.Host(first)))
				continue
			}
			state = append(state,
				fmt.Sprint(device, " route ", podCIDR, " via ", first),
				fmt.Sprint(device, " neighbor ", first, " ", data.VtepMAC),
				fmt.Sprint(device, " fdb ", node.Annotations[publicKeys[family]], " ", data.VtepMAC))
		}
	}
	slices.Sort(state)
	return state, nil
}

// actualState reads the same from the kernel. Routes of protocol "static" are
// the tests' own, and those of "kernel" come with the addresses.
func actualState(c *lab.Cluster, n *lab.Node) ([]string, error) {
	var state []string
	for _, family := range c.Options.Families {
		device := devices[family]
		link, err := n.Netlink().LinkByName(device)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", device, err)
		}
		attrs := link.Attrs()
		if attrs.RawFlags&unix.IFF_UP != 0 {
			state = append(state, fmt.Sprint(device, " up ", attrs.HardwareAddr, " mtu ", attrs.MTU))
		}
		addrs, addrErr := n.Netlink().AddrList(link, netlink.FAMILY_ALL)
		routes, routeErr := n.Netlink().RouteList(link, netlink.FAMILY_ALL)
		neighbors, neighborErr := n.Netlink().NeighList(attrs.Index, netlink.FAMILY_ALL)
		fdb, fdbErr := n.Netlink().NeighList(attrs.Index, unix.AF_BRIDGE)
		if err := errors.Join(addrErr, routeErr, neighborErr, fdbErr); err != nil {
			return nil, err
		}
		for _, addr := range addrs {
			if addr.IP.IsGlobalUnicast() {
				state = append(state, fmt.Sprint(device, " address ", addr.IPNet))
			}
		}
		for _, route := range routes {
			if route.Protocol != unix.RTPROT_KERNEL && route.Protocol != unix.RTPROT_STATIC {
				state = append(state, fmt.Sprint(device, " route ", route.Dst, " via ", route.Gw))
			}
		}
		for kind, entries := range map[string][]netlink.Neigh{" neighbor ": neighbors, " fdb ": fdb} {
			for _, entry := range entries {
				if entry.State&netlink.NUD_PERMANENT != 0 {
					state = append(state, fmt.Sprint(device, kind, entry.IP, " ", entry.HardwareAddr))
				}
			}
		}
	}
	slices.Sort(state)
	return state, nil
}

// converged waits until each node's kernel agrees with the API, and its agent is ready.
func converged(t *testing.T, c *lab.Cluster, nodes ...*lab.Node) {
	t.Helper()
	for _, n := range nodes {
		lab.Eventually(t, func() error {
			want, wantErr := expectedState(c, n)
			got, gotErr := actualState(c, n)
			if diff := cmp.Diff(want, got); diff != "" || wantErr != nil || gotErr != nil {
				return errors.Join(wantErr, gotErr, fmt.Errorf("%s (-want +got):\n%s", n.Name, diff))
			}
			return n.Agent.Ready()
		})
	}
}

// pair is a dual-stack cluster of two nodes with a pod each.
type pair struct {
	*lab.Cluster
	a, b       *lab.Node
	podA, podB *lab.Pod
}

func newPair(t *testing.T) pair {
	t.Helper()
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(2)
	p := pair{c, nodes[0], nodes[1], nodes[0].AddPod(), nodes[1].AddPod()}
	p.works(t)
	return p
}

func (p pair) works(t *testing.T) {
	t.Helper()
	converged(t, p.Cluster, p.a, p.b)
	lab.Mesh(t, p.podA, p.podB)
}

// ghost returns the Node object of a peer that has a lease but no machine.
func ghost(c *lab.Cluster, number int) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("ghost", number), Annotations: map[string]string{
		prefix + "kube-subnet-manager": "true", prefix + "backend-type": "vxlan",
	}}}
	for _, family := range c.Options.Families {
		node.Spec.PodCIDRs = append(node.Spec.PodCIDRs, c.Subnet(family, number).String())
		node.Annotations[publicKeys[family]] = c.Underlay.Addr(family, number).String()
		node.Annotations[dataKeys[family]] = fmt.Sprintf(`{"VNI":1,"VtepMAC":"02:00:00:00:%02x:%02x"}`, int(family), number)
	}
	node.Spec.PodCIDR = node.Spec.PodCIDRs[0]
	return node
}

func create(t *testing.T, c *lab.Cluster, node *corev1.Node) {
	t.Helper()
	if _, err := c.Kube.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
}

func remove(t *testing.T, c *lab.Cluster, name string) {
	t.Helper()
	if err := c.Kube.CoreV1().Nodes().Delete(t.Context(), name, metav1.DeleteOptions{}); err != nil {
		t.Fatal(err)
	}
}

// unready waits until a node's agent says that it is not ready, and why.
func unready(t *testing.T, n *lab.Node, why string) {
	t.Helper()
	lab.Eventually(t, func() error {
		if body, err := n.Get(lab.HealthURL + "/readyz"); err == nil || !strings.Contains(body, why) {
			return fmt.Errorf("/readyz says %q (%v), want a failure with %q", body, err, why) //nolint:errorlint // err may be nil.
		}
		return nil
	})
}

// equal waits until get returns want.
func equal[T comparable](t *testing.T, what string, want T, get func() T) {
	t.Helper()
	lab.Eventually(t, func() error {
		if got := get(); got != want {
			return fmt.Errorf("%s is %v, want %v", what, got, want)
		}
		return nil
	})
}
