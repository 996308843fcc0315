// Package fastpath_test shows that the fast path changes nothing but speed.
package fastpath_test

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"

	"twill/internal/control"
	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
	"twill/internal/subsystem/fastpath"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, except on a guest's one core. The command line still wins.
	if !vm.Inside() {
		_ = flag.Set("test.parallel", "4")
	}
	lab.Main(m)
}

// apiServer makes tests take turns at one, since each costs seconds to start.
var apiServer sync.Mutex

// withoutPins makes an agent attach as it does on kernels that have no tcx.
const withoutPins = "--bpf-dir=/nonexistent"

var tunnels = map[lab.Family]string{lab.IPv4: "flannel.1", lab.IPv6: "flannel-v6.1"}

// servicePort is led to a pod's echo server by pair.service.
const servicePort = 80

// A pair is two nodes with a pod each. Its traffic goes from client to server.
type pair struct {
	*lab.Cluster
	t              *testing.T
	nodes          []*lab.Node
	client, server *lab.Pod
}

// newPair runs on etcd, which starts sooner, unless the test needs kube-proxy.
func newPair(t *testing.T, options lab.Options) *pair {
	t.Helper()
	options.Etcd = options.KubeProxy == ""
	c := newCluster(t, options)
	return pairOf(t, c, c.AddNodes(2)...)
}

func newCluster(t *testing.T, options lab.Options) *lab.Cluster {
	t.Helper()
	if uids, err := sandbox.NewNet(t).ReadFile("/proc/self/uid_map"); err != nil || !strings.Contains(uids, "4294967295") {
		sandbox.Missing(t, "root, which eBPF needs")
	}
	if !options.Etcd {
		apiServer.Lock()
		t.Cleanup(apiServer.Unlock)
	}
	options.Flags = append([]string{"--fast-path=auto"}, options.Flags...)
	return lab.New(t, options)
}

func pairOf(t *testing.T, c *lab.Cluster, nodes ...*lab.Node) *pair {
	t.Helper()
	p := coldPairOf(t, c, nodes...)
	makeBusy(t, p.client, p.server)
	return p
}

// makeBusy gets pods their programs. A burst from one thread counts however little CPU the test gets.
func makeBusy(t *testing.T, pods ...*lab.Pod) {
	t.Helper()
	const discardPort = 9
	lab.Eventually(t, func() (missing error) {
		for _, pod := range pods {
			r, _ := report(pod.Node)
			if veth := vethOf(t, pod); slices.ContainsFunc(r.Interfaces, func(i fastpath.Interface) bool { return i.Name == veth }) {
				continue
			}
			missing = fmt.Errorf("%s has no programs: %+v", pod, r.Status)
			gateway := netip.AddrPortFrom(pod.Node.Subnet(lab.IPv4).Addr().Next(), discardPort)
			pod.Must(func() error {
				conn, err := net.ListenUDP("udp4", nil)
				for i := 0; i < 100 && err == nil; i++ {
					_, err = conn.WriteToUDPAddrPort(nil, gateway)
				}
				_ = conn.Close()
				return err
			})
		}
		return missing
	})
}

// addBusyPod adds a pod that has its programs.
func addBusyPod(t *testing.T, n *lab.Node) *lab.Pod {
	t.Helper()
	pod := n.AddPod()
	makeBusy(t, pod)
	return pod
}

func hasTCX() bool {
	_, err := link.QueryPrograms(link.QueryOptions{Target: 1, Attach: ebpf.AttachTCXIngress})
	return err == nil
}

func coldPairOf(t *testing.T, c *lab.Cluster, nodes ...*lab.Node) *pair {
	t.Helper()
	p := &pair{Cluster: c, t: t, nodes: nodes, client: nodes[0].AddPod(), server: nodes[1].AddPod()}
	for _, n := range nodes {
		// The first rule is kube-proxy's.
		n.Sh(`nft -f - <<END
table inet test {
	counter invalid {}
	counter forwarded {}
	counter opened {}
	counter tunnel-in {}
	counter tunnel-out {}
	chain input { type filter hook input priority 0; udp dport 8472 counter name tunnel-in; }
	chain output { type filter hook output priority 0; udp dport 8472 counter name tunnel-out; }
	chain forward {
		type filter hook forward priority -5
		ct state invalid counter name invalid drop
		ct state new counter name opened
		counter name forwarded
	}
	chain services { type nat hook prerouting priority -100; }
	chain masquerading { type nat hook postrouting priority 99; }
}
END`)
	}
	lab.Reach(t, p.client, p.server)
	return p
}

// service does on the client's node what kube-proxy does for a ClusterIP.
func (p *pair) service(to netip.AddrPort) netip.AddrPort {
	ip, address := "ip", netip.MustParseAddr("10.96.0.10")
	if to.Addr().Is6() {
		ip, address = "ip6", netip.MustParseAddr("fd00:96::10")
	}
	p.nodes[0].Sh(`nft 'insert rule inet test services %[1]s daddr %s meta l4proto { tcp, udp } th dport %d dnat %[1]s to %[4]s'`, ip, address, servicePort, to)
	return netip.AddrPortFrom(address, servicePort)
}

var packetCount = regexp.MustCompile(`packets (\d+)`)

// counter reads one of those in the table "test". A node has "invalid", "opened", "forwarded", "tunnel-in" and "tunnel-out".
func counter(n *lab.Host, name string) int {
	count, _ := strconv.Atoi(packetCount.FindStringSubmatch(n.Run("nft", "list", "counter", "inet", "test", name))[1])
	return count
}

func (p *pair) wantNothingInvalid() {
	p.t.Helper()
	for _, n := range p.nodes {
		if invalid := counter(n.Host, "invalid"); invalid != 0 {
			p.t.Errorf("conntrack on %s called %d packets invalid", n, invalid)
		}
	}
}

// report is `twill flows --json`, without the cost of a process.
func report(n *lab.Node) (r fastpath.Report, err error) {
	dial := func(context.Context, string, string) (conn net.Conn, err error) {
		err = n.Do(func() (err error) { conn, err = net.Dial("unix", control.Dir+"/agent.sock"); return err })
		return conn, err
	}
	client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	answer, err := client.Post("http://agent"+string(fastpath.ReportEndpoint), "", strings.NewReader("{}"))
	if err != nil {
		return r, err
	}
	defer answer.Body.Close()
	err = json.NewDecoder(answer.Body).Decode(&r)
	return r, err
}

// flowsOf returns a node's admitted flows to and from one of a client's sockets.
func flowsOf(t *testing.T, n *lab.Node, socket net.Addr) []fastpath.Flow {
	t.Helper()
	r, err := report(n)
	if err != nil {
		t.Fatal(err)
	}
	address := netip.MustParseAddrPort(socket.String())
	return slices.DeleteFunc(r.Flows, func(f fastpath.Flow) bool {
		ends := []netip.AddrPort{f.In.Source, f.In.Destination, f.Out.Source, f.Out.Destination}
		return f.Protocol != socket.Network() || !slices.Contains(ends, address)
	})
}

// waitFast waits until each node carries more of a socket's packets on the
// fast path, in so many directions.
func waitFast(t *testing.T, socket net.Addr, directions int, nodes ...*lab.Node) {
	t.Helper()
	for _, n := range nodes {
		before := map[fastpath.Leg]uint64{}
		for _, flow := range flowsOf(t, n, socket) {
			before[flow.In] = flow.Packets
		}
		lab.Eventually(t, func() error {
			flows := flowsOf(t, n, socket)
			if moving := slices.DeleteFunc(slices.Clone(flows), func(f fastpath.Flow) bool { return f.Packets == before[f.In] }); len(moving) < directions {
				r, _ := report(n)
				return fmt.Errorf("%s has %d of %d directions of %s %s on the fast path, on %v:\n%+v\nconntrack: %s",
					n, len(moving), directions, socket.Network(), socket, r.Interfaces, flows, entry(n, socket))
			}
			return nil
		})
	}
}

// dial connects to an echo server, and reads its greeting.
func dial(t *testing.T, from *lab.Host, protocol string, to netip.AddrPort) net.Conn {
	t.Helper()
	from.WaitDial(protocol, to)
	conn, err := from.DialContext(t.Context(), protocol, to.String())
	if err == nil && protocol == "tcp" {
		_, err = bufio.NewReader(conn).ReadString('\n')
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// vethOf names the node's end of a pod's interface.
func vethOf(t *testing.T, pod *lab.Pod) string {
	t.Helper()
	inside, err := pod.Netlink().LinkByName("eth0")
	if err != nil {
		t.Fatal(err)
	}
	outside, err := pod.Node.Netlink().LinkByIndex(inside.Attrs().ParentIndex)
	if err != nil {
		t.Fatal(err)
	}
	return outside.Attrs().Name
}

func linkOf(t *testing.T, n *lab.Node, device string) *netlink.LinkAttrs {
	t.Helper()
	found, err := n.Netlink().LinkByName(device)
	must(t, err)
	return found.Attrs()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
