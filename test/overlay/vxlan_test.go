package overlay

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
)

func TestVXLANOptions(t *testing.T) {
	t.Parallel()
	type device struct {
		vni, port     int
		gbp, learning bool
	}
	for name, test := range map[string]struct {
		backend     string
		underlayMTU int
		want        device
		wantMTU     int
	}{
		"defaults on jumbo frames": {`{"Type": "vxlan", "MacPrefix": "0E-2A", "Name": "vxlan0"}`, 9000, device{1, 8472, false, false}, 8930},
		"VNI, Port and MTU":        {`{"Type": "vxlan", "VNI": 4096, "Port": 4789, "MTU": 1400}`, 1500, device{4096, 4789, false, false}, 1330},
		"GBP and Learning":         {`{"Type": "vxlan", "GBP": true, "Learning": true}`, 1500, device{1, 8472, true, true}, 1430},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack, Backend: test.backend, MTU: test.underlayMTU})
			// The wire carries no UDP but this port and VNI, and no fragments.
			c.Underlay.Switch.Sh(`nft 'add table bridge wire; add chain bridge wire forward { type filter hook forward priority 0; }
				add rule bridge wire forward ip frag-off & 0x3fff != 0 drop
				add rule bridge wire forward exthdr frag exists drop
				add rule bridge wire forward udp dport %d @th,96,24 %d accept
				add rule bridge wire forward meta l4proto udp drop'`, test.want.port, test.want.vni)
			nodes := c.AddNodes(2)
			pods := podsOn(t, nodes...)
			wantMTU(t, pods[0], pods[1], test.wantMTU)
			for _, name := range []string{"flannel.", "flannel-v6."} {
				link := vxlanOf(t, nodes[0], fmt.Sprint(name, test.want.vni))
				want(t, link.Name, device{link.VxlanId, link.Port, link.GBP, link.Learning}, test.want)
			}
			if log := nodes[0].Agent.Log(); strings.Contains(log, "level=WARN") {
				t.Errorf("it warned:\n%s", log)
			}
		})
	}
}

func TestDirectRoutingTunnelsOnlyAcrossRouters(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack, Backend: `{"Type": "vxlan", "DirectRouting": true}`})
	nodes := append(c.AddNodes(2), c.AddNode(lab.NodeOptions{Segment: c.AddSegment()}))
	pods := podsOn(t, nodes...)
	for _, family := range lab.DualStack {
		for pod, device := range map[*lab.Pod]string{pods[1]: "eth0", pods[2]: devices[family]} {
			if route := nodes[0].Sh("ip route get %s", pod.IP(family)); !strings.Contains(route, " dev "+device+" ") {
				t.Errorf("%s is not reached through %s: %s", pod.Node, device, route)
			}
		}
	}
}
