package migrate_test

import (
	"strings"
	"testing"

	"twill/internal/lab"
)

// test/backends shows that this route keeps packets off the underlay.
func TestWireGuardsNetworkIsClosedBeforeFlannelStops(t *testing.T) {
	c := newCluster(t, setup{Options: lab.Options{Backend: "wireguard", Families: lab.DualStack}})
	node := c.addNodes(1)[0]
	node.Patch(`{"metadata": {"annotations": {"flannel.alpha.coreos.com/backend-type": "wireguard"}}}`)
	node.refused = true // No agent of twill's starts, which would add the route too.
	c.interrupts(migrate, func() bool { return node.agent == nil })
	routes := node.Sh("ip route; ip -6 route")
	for _, family := range lab.DualStack {
		if !strings.Contains(routes, "unreachable "+c.Network(family).String()) {
			t.Errorf("%s is open to the default route:\n%s", c.Network(family), routes)
		}
	}
}
