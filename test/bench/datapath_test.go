package bench

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

const slowPath = "twill's slow path"

// A route is a way from a client to a server, which listens on trafficPort.
type route struct {
	client, server *lab.Host
	to             netip.AddrPort
}

func direct(client, server *lab.Host, family lab.Family) route {
	return route{client, server, netip.AddrPortFrom(server.IP(family), trafficPort)}
}

// A testbed is two nodes with kube-proxy, a client pod on the first, a server pod
// on each, and two machines outside the cluster.
type testbed struct {
	name                  string
	cluster               *lab.Cluster
	nodes                 []*lab.Node
	client, near, distant *lab.Pod
	outsider, other       *lab.Host
	service               *lab.Service
}

func newTestbed(b *testing.B, name string, options lab.Options) testbed {
	options.KubeProxy, options.Families = "iptables", lab.DualStack
	bed := testbed{name: name, cluster: lab.New(b, options)}
	bed.nodes = bed.cluster.AddNodes(2)
	bed.outsider, bed.other = bed.cluster.Underlay.AddHost("outsider"), bed.cluster.Underlay.AddHost("other")
	bed.client, bed.near, bed.distant = bed.nodes[0].AddPod(), bed.nodes[0].AddPod(), bed.nodes[1].AddPod()
	bed.service = bed.cluster.AddService(trafficPort, bed.distant)
	// Once the later Service works, so does the earlier.
	later := bed.cluster.AddService(lab.EchoPort, bed.distant)
	for _, family := range lab.DualStack {
		for _, node := range bed.nodes {
			bed.outsider.WaitDial("tcp", later.Via(node, family))
		}
	}
	// A pod gets the fast path's programs once it has been busy.
	if name == Twill {
		lab.Eventually(b, func() error {
			for range 20 {
				bed.client.WaitDial("tcp", bed.distant.Echo(lab.IPv4))
				bed.client.WaitDial("tcp", bed.near.Echo(lab.IPv4))
			}
			for i, pods := range []int{2, 1} {
				if report, _ := bed.nodes[i].Twill("flows", "--json"); strings.Count(report, `"name":"veth`) < pods {
					return fmt.Errorf("the pods of %s lack their programs: %.500s", bed.nodes[i], report)
				}
			}
			return nil
		})
	}
	return bed
}

// testbeds holds twill's first. The last has no programs, so its nodes are the host network.
type testbeds []testbed

// newTestbeds leaves out twill's slow path in short mode, if there is Flannel to compare with.
func newTestbeds(b *testing.B) testbeds {
	beds := testbeds{newTestbed(b, Twill, lab.Options{Flags: []string{"--fast-path=auto"}})}
	if !testing.Short() || !lab.HasFlannel() {
		beds = append(beds, newTestbed(b, slowPath, lab.Options{Flags: []string{"--fast-path=off"}}))
	}
	if lab.HasFlannel() {
		beds = append(beds, newTestbed(b, Flannel, lab.Options{Flannel: true}))
	}
	return beds
}

// flushConntrack keeps a row from finding its ports taken by those of the last.
func (beds testbeds) flushConntrack() {
	for _, bed := range beds {
		for _, node := range bed.nodes {
			node.Sh("conntrack -F; conntrack -F -f ipv6")
		}
	}
}

// A way is a kind of route, and what the host network has in its place, if anything.
type way struct{ pods, host func(testbed) route }

func betweenNodes(family lab.Family) func(testbed) route {
	return func(bed testbed) route { return direct(bed.nodes[0].Host, bed.nodes[1].Host, family) }
}

func podToPod(family lab.Family) way {
	return way{func(bed testbed) route { return direct(bed.client.Host, bed.distant.Host, family) }, betweenNodes(family)}
}

func clusterIP(family lab.Family) way {
	return way{func(bed testbed) route { return route{bed.client.Host, bed.distant.Host, bed.service.Addr(family)} }, betweenNodes(family)}
}

func nodePort(node int) way {
	return way{
		func(bed testbed) route {
			return route{bed.outsider, bed.distant.Host, bed.service.Via(bed.nodes[node], lab.IPv4)}
		},
		func(bed testbed) route { return direct(bed.outsider, bed.nodes[1].Host, lab.IPv4) },
	}
}

var (
	nodeToPod = way{func(bed testbed) route { return direct(bed.nodes[0].Host, bed.distant.Host, lab.IPv4) }, betweenNodes(lab.IPv4)}
	oneNode   = way{pods: func(bed testbed) route { return direct(bed.client.Host, bed.near.Host, lab.IPv4) }}
	egress    = way{
		func(bed testbed) route { return direct(bed.client.Host, bed.outsider, lab.IPv4) },
		func(bed testbed) route { return direct(bed.nodes[0].Host, bed.other, lab.IPv4) },
	}
)

// measure gives a row a benchmark of its own, whose end frees the port. Floor is a factor on Flannel.
func (beds testbeds) measure(b *testing.B, way way, w workload, floor float64, goals ...Target) {
	b.Run(w.name, func(b *testing.B) {
		beds.flushConntrack()
		var subjects []Subject
		for _, bed := range beds {
			if bed.name != slowPath || w.connections <= 1 || len(beds) == 2 {
				subjects = append(subjects, w.subject(b, bed.name, way.pods(bed)))
			}
		}
		if way.host != nil {
			subjects = append(subjects, w.subject(b, Host, way.host(beds[len(beds)-1])))
		}
		rounds := w.rounds
		if testing.Short() {
			rounds = (rounds + 1) / 2
		}
		Compare(b, rounds, subjects...).Report(w.name, w.unit, append([]Target{AtLeast(floor, Flannel)}, goals...)...)
	})
}

// BenchmarkDataPath measures each kind of traffic on each way in and out.
func BenchmarkDataPath(b *testing.B) {
	beds, nearHost := newTestbeds(b), AtLeast(0.95, Host)
	across := func(name string, way way) {
		b.Run(name, func(b *testing.B) {
			beds.measure(b, way, tcpRequests, 1.7, nearHost)
			// A stream runs at the host's speed, however far that is from Flannel's.
			beds.measure(b, way, tcpStream, 1, nearHost)
			beds.measure(b, way, udpPackets, 1.5, nearHost)
			beds.measure(b, way, tcpConnections, 1.5)
			beds.measure(b, way, udpQueries, 1.3)
		})
	}
	across("direct", podToPod(lab.IPv4))
	across("ClusterIP", clusterIP(lab.IPv4))
	across("IPv6 ClusterIP", clusterIP(lab.IPv6))
	b.Run("node to pod", func(b *testing.B) { beds.measure(b, nodeToPod, tcpRequests, 1.6, nearHost) })
	b.Run("remote NodePort", func(b *testing.B) { beds.measure(b, nodePort(0), tcpRequests, 1.6) })
	for _, edge := range []struct {
		name string
		way
	}{{"local NodePort", nodePort(1)}, {"egress", egress}, {"one node", oneNode}} {
		b.Run(edge.name, func(b *testing.B) {
			for _, w := range []workload{tcpRequests, tcpConnections, udpQueries} {
				beds.measure(b, edge.way, w, 1)
			}
		})
	}
	b.Run("many", func(b *testing.B) {
		for _, w := range []workload{
			requests(unix.SOCK_STREAM, 1, 100).as("100 TCP connections", 1000, 15),
			requests(unix.SOCK_STREAM, 1, 5000).as("5000 TCP connections", 5000, 9),
			requests(unix.SOCK_STREAM, 1, 50_000).as("50000 TCP connections", 50_000, 5),
			requests(unix.SOCK_DGRAM, 64, 5000).as("5000 UDP flows", 5000, 9),
			requests(unix.SOCK_DGRAM, 64, 50_000).as("50000 UDP flows", 50_000, 5),
		} {
			beds.measure(b, podToPod(lab.IPv4), w, 1.7, nearHost)
		}
	})
	b.Run("with policy", func(b *testing.B) {
		beds.isolate(b)
		across := clusterIP(lab.IPv4)
		beds.measure(b, across, tcpRequests, 1.7, nearHost)
		beds.measure(b, across, tcpConnections, 1.5)
		beds.measure(b, across, udpQueries, 1.3)
	})
}

// isolate puts every pod of twill's under a policy, both ways. Flannel enforces none.
func (beds testbeds) isolate(b *testing.B) {
	for _, bed := range beds {
		if bed.name == Flannel {
			continue
		}
		bed.cluster.API.Apply(fmt.Sprintf(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
			"metadata": {"name": "traffic", "namespace": "default"},
			"spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "egress": [{"to": [{"podSelector": {}}]}],
				"ingress": [{"from": [{"podSelector": {}}], "ports": [{"port": %[1]d}, {"port": %[1]d, "protocol": "UDP"}]}]}}`, trafficPort))
		for _, server := range []*lab.Pod{bed.near, bed.distant} {
			lab.Eventually(b, func() error {
				if _, err := bed.client.DialWithin(time.Second, "tcp", server.Echo(lab.IPv4)); err == nil {
					return fmt.Errorf("the policy is not in force under %s", bed.name)
				}
				return nil
			})
		}
	}
}
