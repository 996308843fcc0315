package endpoints_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"

	"twill/internal/cnistate"
	"twill/internal/endpoints"
	"twill/internal/lab/sandbox"
	"twill/internal/linux/kernel"
	"twill/internal/model"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// A node has a pod bridge, and a table that is told of changes as the agent would.
type node struct {
	*sandbox.Namespace
	t     *testing.T
	table endpoints.Table
	pass  model.Pass
}

func newNode(t *testing.T) *node {
	t.Parallel()
	n := &node{Namespace: sandbox.NewHost(t), t: t}
	n.Sh("ip link add cni0 up type bridge; ip link add docker0 up type bridge")
	n.pass.Host = &kernel.Host{Interfaces: []kernel.Interface{{Name: "cni0", Index: n.index("cni0")}}}
	return n
}

func (n *node) index(name string) (index int) {
	n.Must(func() error {
		link, err := netlink.LinkByName(name)
		if err == nil {
			index = link.Attrs().Index
		}
		return err
	})
	return index
}

func (n *node) plug(port, bridge, address string) (pod *sandbox.Namespace, index int) {
	pod = sandbox.NewNet(n.t)
	n.Sh("ip link add %s up master %s type veth peer name eth0 netns %s", port, bridge, pod.Path())
	pod.Sh("ip link set eth0 up; ip addr add %s dev eth0", address)
	return pod, n.index(port)
}

// expect compares the table with lines like "veth1 web [10.244.0.2]".
func (n *node) expect(changed []int, want ...string) (table *model.Endpoints) {
	n.t.Helper()
	n.pass.Links = kernel.LinkChanges{Indexes: changed}
	n.table.Update(&n.pass)
	n.Must(func() (err error) {
		table, err = n.pass.Endpoints()
		return err
	})
	var got []string
	for _, e := range table.List {
		got = append(got, fmt.Sprint(e.PortName, " ", e.Pod.Name, " ", e.Addresses))
	}
	if !slices.Equal(got, want) {
		n.t.Errorf("got %q, want %q", got, want)
	}
	return table
}

func TestTheTableFollowsThePortsThatChange(t *testing.T) {
	n := newNode(t)
	pod, first := n.plug("veth1", "cni0", "10.244.0.2/24")
	n.plug("veth2", "docker0", "172.17.0.2/16")
	const unrecorded = "veth1  [10.244.0.2]"
	if n.expect(nil, unrecorded) != n.expect([]int{first}, unrecorded) {
		t.Error("the table is new, though nothing changed")
	}

	// A record outranks what the pod's interface shows.
	id := cnistate.ID{Network: "cbr0", Container: "c", IfName: "eth0"}
	_, second := n.plug(id.HostVeth(), "cni0", "10.244.0.99/24")
	n.Must(func() error {
		return cnistate.SaveAttachment(cnistate.Attachment{
			ID: id, Pod: cnistate.Pod{Name: "web"}, HostIndex: second, Addresses: []netip.Prefix{netip.MustParsePrefix("10.244.0.3/24")},
		})
	})
	recorded := id.HostVeth() + " web [10.244.0.3]"
	n.expect([]int{second}, unrecorded, recorded)

	pod.Sh("ip addr add 10.244.0.4/24 dev eth0")
	n.expect(nil, unrecorded, recorded)
	n.pass.RereadEndpoints()
	n.expect(nil, "veth1  [10.244.0.2 10.244.0.4]", recorded)

	n.Sh("ip link del veth1")
	n.expect([]int{first}, recorded)
}
