package backends

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"twill/internal/backendset"
	"twill/internal/lab"
	"twill/internal/lab/vm"
	"twill/internal/linux/kernel"
	"twill/internal/status"
)

// A rollout is a cluster under steady traffic, whose backend changes.
type rollout struct {
	*testing.T
	cluster *lab.Cluster
	nodes   []*lab.Node
	pods    []*lab.Pod
	streams map[string]*lab.Stream
}

// newRollout makes nodes with strict reverse-path filtering, which is the harder case.
func newRollout(t *testing.T, options lab.Options, count int) *rollout {
	if options.Families == nil {
		options.Families = lab.DualStack
	}
	r := &rollout{T: t, cluster: lab.New(t, options), streams: map[string]*lab.Stream{}}
	for _, node := range r.cluster.AddNodes(count) {
		node.Sysctl("net/ipv4/conf/all/rp_filter", "1")
		r.nodes, r.pods = append(r.nodes, node), append(r.pods, node.AddPod())
	}
	for _, pod := range r.pods {
		waitLongerForNeighbors(pod.Host, "eth0")
		waitLongerForNeighbors(pod.Node.Host, "eth0", kernel.PodBridge)
	}
	return r
}

// waitLongerForNeighbors is for a guest that is short of CPU, where a round trip can take six
// seconds. By default Linux gives a neighbour up after three, and then drops its packets.
func waitLongerForNeighbors(host *lab.Host, links ...string) {
	for _, link := range links {
		host.Sysctl("net/ipv4/neigh/"+link+"/ucast_solicit", "60")
		host.Sysctl("net/ipv6/neigh/"+link+"/ucast_solicit", "60")
	}
}

// step logs with the time, to hold against that of a loss.
func (r *rollout) step(what string) {
	r.Helper()
	r.Log(time.Now().Format(time.StampMilli), what)
}

// pace keeps an emulated guest from dropping packets for want of CPU.
func pace() time.Duration {
	if vm.Inside() {
		return 25 * time.Millisecond
	}
	return 3 * time.Millisecond
}

// startTraffic has each pair of pods exchange full-size datagrams in each family.
func (r *rollout) startTraffic() {
	lab.Mesh(r, r.pods...)
	for i, from := range r.pods {
		for _, to := range r.pods[:i] {
			for _, family := range r.cluster.Options.Families {
				r.streams[fmt.Sprint(from.Node, " and ", to.Node, " in ", family)] = from.StreamEvery(pace(), to.Echo(family)).FullSize()
			}
		}
	}
}

// stopTraffic fails the test if a stream lost a datagram.
func (r *rollout) stopTraffic() {
	r.Helper()
	sent := 0
	for name, stream := range r.streams {
		stream.WaitFlowing()
		loss := stream.Stop()
		if sent += loss.Sent; loss.Lost > 0 {
			r.Errorf("between %s: %+v", name, loss)
		}
	}
	r.Logf("%d datagrams were sent", sent)
	if clear(r.streams); r.Failed() {
		r.FailNow() // The agents' logs then end where the loss is.
	}
}

// losesNothing makes changes under traffic.
func (r *rollout) losesNothing(changes func(*rollout)) {
	r.Helper()
	r.startTraffic()
	changes(r)
	r.stopTraffic()
	for _, node := range r.nodes {
		if log := node.Agent.FullLog(); strings.Contains(log, "msg=repaired") || strings.Contains(log, "the kernel refuses") {
			r.Errorf("the agent found fault with its own work:\n%s", log)
		}
	}
}

// configure changes the cluster's configuration. An agent reads it when it starts.
func (r *rollout) configure(backend string) {
	r.step("the backend is now " + backend)
	r.cluster.Options.Backend = backend
	if r.cluster.Options.Etcd {
		if _, err := r.cluster.Etcd.Client.Put(r.Context(), lab.EtcdPrefix+"/config", r.cluster.NetConf()); err != nil {
			r.Fatal(err)
		}
		return
	}
	for _, node := range r.nodes {
		node.WriteFile(lab.NetConfPath, r.cluster.NetConf())
	}
}

func (r *rollout) restart(nodes ...*lab.Node) {
	for _, node := range nodes {
		node.Agent.Restart()
		r.step(node.Name + " has restarted")
	}
}

// startFromDisk kills a node's agent, and has the next one come up before the API server answers.
func (r *rollout) startFromDisk(node *lab.Node) {
	if node.Agent.Running() {
		node.Agent.Kill()
	}
	r.cluster.API.Cut()
	node.Agent.Launch()
	node.Agent.WaitLog("leased")
	r.cluster.API.Restore()
	node.Agent.WaitReady()
	r.step(node.Name + " has started from its disk")
}

// changeTo takes the whole cluster to a backend, which has these devices.
func (r *rollout) changeTo(backend string, devices ...string) {
	r.Helper()
	r.configure(backend)
	r.restart(r.nodes...)
	r.awaitDone(backend, devices...)
}

func (r *rollout) status(node *lab.Node) (s status.Status, err error) {
	err = ask(r.Context(), node, string(status.Endpoint), &s)
	return s, err
}

// awaitProgress waits until a node has moved so many peers, and waits for the named ones.
func (r *rollout) awaitProgress(node *lab.Node, moved int, waiting ...*lab.Node) (change *backendset.Change) {
	r.Helper()
	lab.Eventually(r, func() error {
		s, err := r.status(node)
		change = backendset.Progress.Of(s)
		if change == nil || len(change.Waiting)+change.Moved != moved+len(waiting) {
			return fmt.Errorf("%s reports %+v: %w", node, change, err)
		}
		stuck := slices.DeleteFunc(slices.Clone(change.Waiting), func(p backendset.WaitingPeer) bool { return p.Backend == change.To })
		if !slices.EqualFunc(stuck, waiting, func(p backendset.WaitingPeer, n *lab.Node) bool { return p.Name == n.Name }) {
			return fmt.Errorf("%s reports %+v", node, change)
		}
		return nil
	})
	return change
}

// awaitDone waits until nothing is left of the change or the old backend.
func (r *rollout) awaitDone(backend string, devices ...string) {
	r.Helper()
	want := struct {
		Type string
		Port uint16
	}{Type: backend}
	_ = json.Unmarshal([]byte(backend), &want) // A bare name is the type.
	for _, node := range r.nodes {
		lab.Eventually(r, func() error {
			s, err := r.status(node)
			links, linksErr := node.Netlink().LinkList()
			var found []string
			for _, link := range links {
				if link.Attrs().Alias == kernel.OwnerAlias && strings.HasPrefix(link.Attrs().Name, "flannel") {
					found = append(found, link.Attrs().Name)
				}
			}
			slices.Sort(found)
			filter, _ := node.ReadFile("/proc/sys/net/ipv4/conf/eth0/rp_filter")
			_, noFile := node.ReadFile("/var/lib/twill/" + backendset.File)
			switch change := backendset.Progress.Of(s); {
			case err != nil || linksErr != nil:
				return errors.Join(err, linksErr)
			case change != nil || s.Backend != want.Type || s.Unready != "" || len(s.Problems) > 0 || want.Port != 0 && s.Tunnels[0].Port != want.Port:
				return fmt.Errorf("%s runs %s on %v, with the change %+v, the problems %v, unready: %q", node, s.Backend, s.Tunnels, change, s.Problems, s.Unready)
			case s.MTU != s.ReceiveMTU:
				return fmt.Errorf("%s has its pods send %d bytes and accept %d", node, s.MTU, s.ReceiveMTU)
			case !slices.Equal(found, slices.Sorted(slices.Values(devices))):
				return fmt.Errorf("%s has the devices %s", node, found)
			case filter != "0\n" || noFile == nil:
				return fmt.Errorf("%s has rp_filter %q on eth0, or still its file of the change", node, filter)
			case !r.cluster.Options.Etcd && (node.Annotation("backend-offers") != "" || node.Annotation("backend-type") != want.Type):
				return fmt.Errorf("%s publishes %s", node, node.Object().Annotations)
			}
			return nil
		})
	}
}

// wantRoute checks the link by which a pod's node sends to another pod.
func (r *rollout) wantRoute(from, to *lab.Pod, link string) {
	r.Helper()
	lab.Eventually(r, func() error {
		routes, err := from.Node.Netlink().RouteGet(to.IP(lab.IPv4).AsSlice())
		if err != nil {
			return err
		}
		found, err := from.Node.Netlink().LinkByIndex(routes[0].LinkIndex)
		if err == nil && found.Attrs().Name != link {
			err = fmt.Errorf("%s sends to %s by %s, want %s", from.Node, to.Node, found.Attrs().Name, link)
		}
		return err
	})
}

// reboot takes from a node what a reboot would take of the overlay.
func (r *rollout) reboot(node *lab.Node) {
	node.Agent.Kill()
	links, err := kernel.Dump(node.Netlink().LinkList)
	routes, routesErr := kernel.Dump(func() ([]netlink.Route, error) { return node.Netlink().RouteList(nil, netlink.FAMILY_ALL) })
	err = errors.Join(err, routesErr)
	for _, route := range routes {
		if route.Protocol == kernel.RouteProtocol {
			err = errors.Join(err, node.Netlink().RouteDel(&route))
		}
	}
	for _, link := range links {
		if strings.HasPrefix(link.Attrs().Name, "flannel") {
			err = errors.Join(err, node.Netlink().LinkDel(link))
		}
	}
	if err != nil {
		r.Fatal(err)
	}
	node.Sh("rm -r /run/flannel/*")
}
