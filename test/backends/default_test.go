package backends

import (
	"testing"

	"twill/internal/lab"
)

// With no Backend key Flannel runs udp, and twill vxlan.
func TestANetworkKeepsFlannelsDefaultBackend(t *testing.T) {
	t.Parallel()
	for _, store := range []string{kubernetes, etcd} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{NetConf: `{"Backend": null}`, Etcd: store == etcd})
			first := addStandIn(t, c, "udp", 1472, lab.NodeOptions{})
			joined := c.AddNode()
			first.addPeer(joined)
			near, far := joined.AddPod(), first.node.AddPod()
			lab.Mesh(t, near, far)

			first.stop()
			first.node.Agent.Start()
			joined.Agent.Restart()
			lab.Mesh(t, near, far)
			for _, node := range []*lab.Node{joined, first.node} {
				if devices := node.Sh("ip -br link show type vxlan"); devices != "" {
					t.Errorf("%s has %s", node.Name, devices)
				}
			}
		})
	}
}
