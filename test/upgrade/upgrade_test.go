// Package upgrade moves running nodes from the last release to this tree.
package upgrade

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	releasedConflist = `{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
		{"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}},
		{"type": "portmap", "capabilities": {"portMappings": true}}]}`
	onlyTrustedReachDB = `{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "db", "namespace": "default"},
		"spec": {"podSelector": {"matchLabels": {"role": "db"}}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"role": "trusted"}}}]}]}}`
	hostPort = 8080
	sinkPort = 9
)

func startReleased(t *testing.T, c *lab.Cluster) *lab.Node {
	t.Helper()
	n := c.AddNode(lab.NodeOptions{Stopped: true})
	n.Agent.Path = lab.ReleasedBinary(t, "twill")
	n.WriteFile(lab.ConflistPath, releasedConflist)
	n.Sh(`for name in %s/*; do ln -sf %s "$name"; done`, lab.PluginDir, lab.ReleasedBinary(t, "twill-cni"))
	n.Agent.Start()
	return n
}

func upgrade(n *lab.Node) {
	n.Agent.Stop()
	n.InstallPlugins(lab.Twill)
	n.Agent.Path = lab.Binary("twill")
	n.Agent.Start()
}

// sink counts the datagrams that reach a pod's sinkPort.
func sink(t *testing.T, pod *lab.Pod) *atomic.Int64 {
	var socket net.PacketConn
	pod.Must(func() (err error) { socket, err = net.ListenPacket("udp", fmt.Sprint(":", sinkPort)); return err })
	t.Cleanup(func() { _ = socket.Close() })
	var arrived atomic.Int64
	go func() {
		for buffer := make([]byte, 1); ; arrived.Add(1) {
			if _, _, err := socket.ReadFrom(buffer); err != nil {
				return
			}
		}
	}()
	return &arrived
}

// sendForever sends to a pod's sinkPort every few milliseconds, until the test ends.
func sendForever(t *testing.T, from, to *lab.Pod, family lab.Family) {
	conn, err := from.DialContext(t.Context(), "udp", netip.AddrPortFrom(to.IP(family), sinkPort).String())
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		defer conn.Close()
		for ; t.Context().Err() == nil; time.Sleep(5 * time.Millisecond) {
			_, _ = conn.Write([]byte{0}) // Only what arrives counts.
		}
	}()
}

func waitForPolicy(t *testing.T, n *lab.Node, pod *lab.Pod) {
	t.Helper()
	lab.Eventually(t, func() error {
		out, err := n.Twill("policy", "status")
		for line := range strings.Lines(out) {
			if fields := strings.Fields(line); len(fields) > 5 && fields[0] == "default/"+pod.Name && fields[5] == "db" {
				return nil
			}
		}
		return fmt.Errorf("%s is not under its policy (%v):\n%s", pod, err, out) //nolint:errorlint // err may be nil.
	})
}

func TestAnUpgradeLosesNoPacketAndNoState(t *testing.T) {
	c := lab.New(t, lab.Options{Families: lab.DualStack, Flags: []string{"--network-policy=enforce"}})
	a, b := startReleased(t, c), startReleased(t, c)
	role := func(name string) lab.PodOptions { return lab.PodOptions{Labels: map[string]string{"role": name}} }
	asWeb := lab.PodOptions{Ports: []corev1.ContainerPort{{ContainerPort: 80, HostPort: hostPort, Protocol: "UDP"}}}
	db, web, trusted, stranger := a.AddPod(role("db")), a.AddPod(asWeb), b.AddPod(role("trusted")), b.AddPod()
	c.API.Apply(onlyTrustedReachDB)
	waitForPolicy(t, a, db)

	arrived, streams := sink(t, db), map[string]*lab.Stream{}
	for _, family := range lab.DualStack {
		sendForever(t, stranger, db, family)
		sendForever(t, web, db, family)
		streams[fmt.Sprint(family, " between pods")] = stranger.Stream(web.Echo(family))
		streams[fmt.Sprint(family, " under a policy")] = trusted.Stream(db.Echo(family))
		streams[fmt.Sprint(family, " out of the cluster")] = web.Stream(c.Outside.Echo(family))
		streams[fmt.Sprint(family, " to a host port")] = c.Outside.Stream(netip.AddrPortFrom(a.IP(family), hostPort))
	}
	const showState = "cd /var/lib/cni/networks/cbr0; grep . 10.* fd00* /var/lib/cni/flannel/* " + lab.SubnetEnvPath + "; ip -br link show flannel.1"
	for _, n := range []*lab.Node{a, b} {
		state, lease := n.Sh(showState), n.Object().Annotations
		upgrade(n)
		for _, stream := range streams {
			stream.WaitFlowing()
		}
		now := n.Object().Annotations
		maps.DeleteFunc(now, func(key, _ string) bool { return lease[key] == "" })
		if !maps.Equal(now, lease) || n.Sh(showState) != state {
			t.Errorf("%s went from\n%v\n%s\nto\n%v\n%s", n, lease, state, now, n.Sh(showState))
		}
		// The plugin's tables have new rules, and the agent cannot tell an old layout from damage.
		if log := n.Agent.Log(); strings.Count(log, "level=WARN") > min(1, strings.Count(log, `msg=repaired kind="host ports"`)) {
			t.Errorf("%s took what the release left for a fault:\n%s", n, log)
		}
	}
	waitForPolicy(t, a, db)
	lab.Reach(t, trusted, db)
	for name, stream := range streams {
		if loss := stream.Stop(); loss.Lost > 0 {
			t.Errorf("%s: %+v", name, loss)
		}
	}
	if count := arrived.Load(); count > 0 {
		t.Errorf("%d denied datagrams arrived", count)
	}
	sendForever(t, trusted, db, lab.IPv4)
	lab.Eventually(t, func() error {
		if arrived.Load() == 0 {
			return fmt.Errorf("%s counts no datagram, even an allowed one", db)
		}
		return nil
	})

	// The new programs can check, restore and remove what the old ones made.
	if err := a.CNI(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.CheckNetworkList(ctx, list, web.Runtime)
	}); err != nil {
		t.Error(err)
	}
	a.Sh("nft flush ruleset")
	c.Outside.WaitDial("udp", netip.AddrPortFrom(a.IP(lab.IPv4), hostPort))
	if fresh := a.AddPod(); fresh.IP(lab.IPv4) != web.IP(lab.IPv4).Next() {
		t.Errorf("the pod after %s got %s", web.IP(lab.IPv4), fresh.IP(lab.IPv4))
	}
	web.Remove()
	if left := a.Sh("ls /var/lib/cni/networks/cbr0; nft list table inet twill_cni || true"); strings.Contains(left, web.IP(lab.IPv4).String()) {
		t.Errorf("DEL left some of %s:\n%s", web.IP(lab.IPv4), left)
	}
}

func TestTheReleasesSavedLeaseStartsPods(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	n := startReleased(t, c)
	subnet := n.Subnet(lab.IPv4)
	lab.Eventually(t, func() error { _, err := n.Exec("test", "-s", "/var/lib/twill/lease.json"); return err })
	n.Agent.Stop()
	c.Etcd.Stop()
	n.Sh("rm %s; ip link del flannel.1", lab.SubnetEnvPath)
	n.InstallPlugins(lab.Twill)
	n.Agent.Path = lab.Binary("twill")
	n.Agent.Launch()
	lab.Eventually(t, func() error { _, err := n.Exec("test", "-s", lab.SubnetEnvPath); return err })
	if ip := n.AddPod().IP(lab.IPv4); !subnet.Contains(ip) {
		t.Errorf("a pod got %s, outside %s", ip, subnet)
	}
}
