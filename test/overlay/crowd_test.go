package overlay

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
)

// In a large cluster routes get scopes, for the kernel's hash table alone.
func TestRoutesOfALargeClusterWorkAsAnyOthers(t *testing.T) {
	t.Parallel()
	const absentPeers = 1100
	c := lab.New(t, lab.Options{Etcd: true, Networks: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}})
	change := func(ops ...clientv3.Op) {
		for some := range slices.Chunk(ops, 100) {
			if _, err := c.Etcd.Client.Txn(t.Context()).Then(some...).Commit(); err != nil {
				t.Fatal(err)
			}
		}
	}
	var joins, departures []clientv3.Op
	for i := range absentPeers {
		key := fmt.Sprintf("%s/subnets/%s-24", lab.EtcdPrefix, c.Subnet(lab.IPv4, 1000+i).Addr())
		lease := fmt.Sprintf(`{"PublicIP":"172.16.%d.%d","BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"02:00:00:00:%02[1]x:%02x"}}`, i/256, i%256)
		joins, departures = append(joins, clientv3.OpPut(key, lease)), append(departures, clientv3.OpDelete(key))
	}
	change(joins...)
	nodes := c.AddNodes(2)
	n, pods := nodes[0], podsOn(t, nodes...)
	wantSource(t, n.Host, pods[1].Echo(lab.IPv4), n.Subnet(lab.IPv4).Addr())

	waitRoutes := func(count int, spread bool) {
		t.Helper()
		lab.Eventually(t, func() error {
			routes, err := n.Netlink().RouteList(vxlanOf(t, n, devices[lab.IPv4]), netlink.FAMILY_V4)
			scopes := map[netlink.Scope]bool{}
			for _, route := range routes {
				scopes[route.Scope] = true
			}
			if err == nil && (len(routes) != count || len(scopes) > 100 != spread) {
				return fmt.Errorf("%d routes have %d scopes; want %d routes, spread: %t", len(routes), len(scopes), count, spread)
			}
			return err
		})
	}
	waitRoutes(1+absentPeers, true)
	change(departures[:100]...)
	waitRoutes(1+absentPeers-100, true)
	want(t, "the number of repairs", strings.Count(n.Agent.Log(), "msg=repaired"), 0)

	if lab.HasFlannel() {
		n.Agent.Stop()
		n.InstallAgent(lab.Flannel)
		n.Agent.Start()
		waitRoutes(1+absentPeers-100, false)
	}
	change(departures[100:]...)
	waitRoutes(1, false)
	lab.Mesh(t, pods...)
}
