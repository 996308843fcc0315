package migrate_test

import (
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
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

// Flannel's IPsec needs the default route, so it must not be closed.
func TestIPsecNeedsTheImageWithStrongSwanAndNoRoute(t *testing.T) {
	sandbox.Tool(t, "/usr/lib/ipsec/charon")
	c := newCluster(t, setup{Options: lab.Options{Backend: `{"Type": "ipsec", "PSK": "` + strings.Repeat("k", 96) + `"}`}})
	node := c.addNodes(1)[0]
	node.Patch(`{"metadata": {"annotations": {"flannel.alpha.coreos.com/backend-type": "ipsec"}}}`)
	node.Sh("mount -t tmpfs none /usr/lib/ipsec")
	c.fails(migrate, "add -ipsec to its tag", "Nothing was changed")

	node.Sh("umount /usr/lib/ipsec")
	node.refused = true
	c.interrupts(migrate, func() bool { return node.agent == nil })
	if routes := node.Sh("ip route"); strings.Contains(routes, "unreachable") {
		t.Errorf("Flannel's peers are cut off:\n%s", routes)
	}
}

func TestExtensionNeedsItsProgramsInTheImage(t *testing.T) {
	sandbox.Tool(t, "/usr/lib/ipsec/charon")
	c := newCluster(t, setup{Options: lab.Options{Backend: `{"Type": "extension", "PostStartupCommand": "A=b true", "SubnetAddCommand": "site-router add $SUBNET"}`}})
	node := c.addNodes(1)[0]
	node.Patch(`{"metadata": {"annotations": {"flannel.alpha.coreos.com/backend-type": "extension"}}}`)
	c.fails(migrate, "run site-router, which this image lacks", "Nothing was changed")
	node.Sh("mount -t tmpfs none /usr/lib/ipsec")
	c.fails(migrate, "add -ipsec to its tag", "Nothing was changed")
}
