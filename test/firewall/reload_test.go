package firewall_test

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

// Operators save `nft list ruleset` as their boot-time firewall. One line that
// nft cannot read again leaves the host with none.
func TestASavedRulesetLoads(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"vxlan", "udp", "host-gw"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			options := lab.Options{Backend: backend, Families: lab.DualStack, NetConf: `{"NoMasquerade": ["172.16.0.0/12"], "TunnelSources": ["203.0.113.0/28"]}`}
			if backend == "udp" {
				options.Families = lab.IPv4Only
			}
			c := lab.New(t, options)
			nodes := c.AddNodes(2)
			node, remote := nodes[0], nodes[1].AddPod()
			pod := node.AddPod(lab.PodOptions{Ports: []corev1.ContainerPort{{ContainerPort: 80, HostPort: 8080, Protocol: corev1.ProtocolTCP}}})
			if backend == "vxlan" { // So that the set of strangers has an element.
				intrude(t, c.Outside, pod, c.Outside.IP(lab.IPv4), tunnelOf(node.IP(lab.IPv4))).wantDropped(pod, node, strangerDrops)
			}
			load := "nft -f - <<'END'\nflush ruleset\n" + node.Sh("nft list ruleset") + "\nEND"

			// At boot there is no interface but lo.
			booting := sandbox.NewNet(t)
			booting.Sh("%s", load)
			const list = "nft --stateless list table inet twill | grep -v expires"
			if diff := cmp.Diff(node.Sh(list), booting.Sh(list)); diff != "" {
				t.Errorf("the table (-saved +loaded):\n%s", diff)
			}

			node.Sh("%s", load)
			node.Agent.WaitLog("deleted by nft")
			node.Agent.WaitReady()
			wantEgress(t, c, pod)
			lab.Reach(t, remote, pod)
			c.Outside.WaitDial("tcp", netip.AddrPortFrom(node.IP(lab.IPv4), 8080))
		})
	}
}
