package backends

import (
	"testing"

	"twill/internal/lab"
)

func TestHostGatewayNamesAPeerBehindARouter(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Backend: "host-gw", Etcd: true})
	nodes := c.AddNodes(2)
	stranger := c.AddNode(lab.NodeOptions{Segment: c.AddSegment()})
	nodes[0].Agent.WaitLog("peer " + stranger.Subnet(lab.IPv4).Addr().String())
	nodes[0].Agent.WaitLog(stranger.IP(lab.IPv4).String() + " is not on any of this node's links")
	lab.Mesh(t, nodes[0].AddPod(), nodes[1].AddPod())
}
