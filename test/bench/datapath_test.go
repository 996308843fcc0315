package bench

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"twill/internal/lab"
)

const slowPath = "twill's slow path"

// A route is a way from a client to a server.
type route struct {
	client, server *lab.Host
	to             netip.Addr
}

// A testbed is two nodes with kube-proxy, a client pod on the first, and a server pod on each.
type testbed struct {
	name                  string
	cluster               *lab.Cluster
	nodes                 []*lab.Node
	client, near, distant *lab.Pod
	service               *lab.Service
}

func newTestbed(b *testing.B, name string, options lab.Options) testbed {
	options.KubeProxy, options.Families = "iptables", lab.DualStack
	bed := testbed{name: name, cluster: lab.New(b, options)}
	bed.nodes = bed.cluster.AddNodes(2)
	bed.client, bed.near, bed.distant = bed.nodes[0].AddPod(), bed.nodes[0].AddPod(), bed.nodes[1].AddPod()
	bed.service = bed.cluster.AddService(trafficPort, bed.distant)
	// Once the later Service works, so does the earlier.
	bed.client.WaitDial("tcp", bed.cluster.AddService(lab.EchoPort, bed.distant).Addr(lab.IPv4))
	return bed
}

func (bed testbed) between(server *lab.Pod, family lab.Family) route {
	return route{bed.client.Host, server.Host, server.IP(family)}
}

func BenchmarkDataPath(b *testing.B) {
	beds := []testbed{
		newTestbed(b, Twill, lab.Options{Flags: []string{"--fast-path=auto"}}),
		newTestbed(b, slowPath, lab.Options{Flags: []string{"--fast-path=off"}}),
	}
	if lab.HasFlannel() {
		beds = append(beds, newTestbed(b, Flannel, lab.Options{Flannel: true}))
	}
	// The host network is that of the nodes with no programs attached.
	compare := func(b *testing.B, w workload, way func(testbed) route, targets ...Target) {
		var subjects []Subject
		for _, bed := range beds {
			subjects = append(subjects, w.subject(b, bed.name, way(bed)))
		}
		if r := way(beds[1]); r.server != beds[1].near.Host {
			from, to, family := beds[1].nodes[0], beds[1].nodes[1], lab.IPv4
			if r.to.Is6() {
				family = lab.IPv6
			}
			subjects = append(subjects, w.subject(b, Host, route{from.Host, to.Host, to.IP(family)}))
		}
		Compare(b, w.rounds, subjects...).Report(w.name, w.unit, targets...)
	}
	// Each gets a benchmark of its own, whose end frees the port.
	all := func(b *testing.B, way func(testbed) route, judged bool) {
		for _, w := range []workload{tcpStream, tcpRequests, udpPackets, tcpConnections} {
			b.Run(w.name, func(b *testing.B) {
				var targets []Target
				if judged {
					targets = w.targets
				}
				compare(b, w, way, targets...)
			})
		}
	}
	direct := func(bed testbed) route { return bed.between(bed.distant, lab.IPv4) }

	b.Run("direct", func(b *testing.B) { all(b, direct, true) })
	b.Run("ClusterIP", func(b *testing.B) {
		all(b, func(bed testbed) route {
			return route{bed.client.Host, bed.distant.Host, bed.service.Addr(lab.IPv4).Addr()}
		}, true)
	})
	b.Run("IPv6", func(b *testing.B) {
		all(b, func(bed testbed) route { return bed.between(bed.distant, lab.IPv6) }, false)
	})
	b.Run("one node", func(b *testing.B) {
		all(b, func(bed testbed) route { return bed.between(bed.near, lab.IPv4) }, false)
	})
	b.Run("10000 flows", func(b *testing.B) { compare(b, manyFlows, direct) })
	// Flannel enforces none.
	b.Run("with policy", func(b *testing.B) {
		for _, bed := range beds[:2] {
			bed.cluster.API.Apply(fmt.Sprintf(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
				"metadata": {"name": "traffic", "namespace": "default"},
				"spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "egress": [{"to": [{"podSelector": {}}]}],
					"ingress": [{"from": [{"podSelector": {}}], "ports": [{"port": %[1]d}, {"port": %[1]d, "protocol": "UDP"}]}]}}`, trafficPort))
			lab.Eventually(b, func() error {
				if _, err := bed.client.DialWithin(time.Second, "tcp", bed.distant.Echo(lab.IPv4)); err == nil {
					return fmt.Errorf("the policy is not in force under %s", bed.name)
				}
				return nil
			})
		}
		all(b, direct, false)
	})
}
