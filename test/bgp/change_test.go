package bgp_test

import (
	"fmt"
	"testing"

	"twill/internal/lab"
)

func TestChangeToVXLANAndBackLosesNothing(t *testing.T) {
	t.Parallel()
	r := newRacks(t, design{make: bird, routerASN: routerASN, farASN: otherRackASN})
	nodes, bgp := []*lab.Node{r.far, r.near, r.neighbor}, r.Options.Backend
	changeTo := func(backend, kind string) {
		r.Options.Backend = backend
		for _, node := range nodes {
			node.WriteFile(lab.NetConfPath, r.NetConf())
			node.Agent.Restart()
		}
		for _, node := range nodes {
			lab.Eventually(t, func() error {
				if offers := node.Annotation("backend-offers"); offers != "" || node.Annotation("backend-type") != kind {
					return fmt.Errorf("the change has not ended on %s: %s", node, offers)
				}
				return nil
			})
		}
	}
	waitRoutes(t, r.Outside, fromDaemon, routesTo(nodes...)...)
	losingNothing(t, r.farPod, []*lab.Host{r.nearPod.Host}, func() {
		changeTo("vxlan", "vxlan")
		waitRoutes(t, r.Outside, fromDaemon)
		waitRoutes(t, r.near.Host, learned)
		changeTo(bgp, "bgp")
		waitRoutes(t, r.Outside, fromDaemon, routesTo(nodes...)...)
	})
}
