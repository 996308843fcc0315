package backends

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
)

const (
	vni2     = `{"Type": "vxlan", "VNI": 2}`
	port4789 = `{"Type": "vxlan", "Port": 4789}`
)

var vni2Devices = []string{"flannel.2", "flannel-v6.2"}

// chains holds runs of changes that every kernel can make, each with its store.
var chains = map[string]struct {
	options lab.Options
	changes func(*rollout)
}{
	"VNI and routing": {lab.Options{}, func(r *rollout) {
		r.changeTo(vni2, vni2Devices...)
		r.changeTo("host-gw")
		r.changeTo(directRouting("vxlan"), vxlanDevices[:]...)
		r.changeTo("vxlan", vxlanDevices[:]...)
		r.wantRoute(r.pods[0], r.pods[1], "flannel.1")
	}},
	"port and udp": {lab.Options{Etcd: true}, func(r *rollout) {
		r.changeTo(port4789, vxlanDevices[:]...)
		r.changeTo("udp", "flannel0")
		r.stopTraffic() // The udp backend pauses while its agent restarts.
		r.configure("vxlan")
		r.restart(r.nodes...)
		r.startTraffic()
		r.awaitDone("vxlan", vxlanDevices[:]...)
	}},
	"extension and alloc": {lab.Options{Etcd: true}, func(r *rollout) {
		// The commands are slow, and the second would delete any backend's route.
		r.changeTo(`{
			"Type": "extension",
			"SubnetAddCommand": "sleep 0.2; ip route replace $SUBNET via $PUBLIC_IP && ip route replace $IPV6SUBNET via $PUBLIC_IPV6",
			"SubnetRemoveCommand": "ip route del $SUBNET; ip route del $IPV6SUBNET"
		}`)
		r.changeTo("host-gw")
		for _, node := range r.nodes {
			for _, family := range lab.DualStack {
				r.cluster.Outside.Sh("ip route add %s via %s", node.Subnet(family), node.IP(family))
			}
		}
		r.changeTo("alloc")
		r.changeTo("vxlan", vxlanDevices[:]...)
	}},
}

func TestChangeLosesNoPacket(t *testing.T) {
	t.Parallel()
	for name, chain := range chains {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			newRollout(t, chain.options, 3).losesNothing(chain.changes)
		})
	}
}

func TestChangeBesideFlannel(t *testing.T) {
	lab.NeedFlannel(t)
	t.Parallel()
	newRollout(t, lab.Options{}, 2).changesBesideFlannel("host-gw")
}

// changesBesideFlannel adds a node with upstream's agent and plugins, which is the last to change.
func (r *rollout) changesBesideFlannel(backend string, devices ...string) {
	flannel := r.cluster.AddNode(lab.NodeOptions{Flannel: true})
	r.pods = append(r.pods, flannel.AddPod())
	// Flannel leaves no room for the IPv6 tunnel's header, so its pods' largest packets fail before any change.
	r.pods[len(r.pods)-1].Sh("ip link set eth0 mtu 1430")
	r.losesNothing(func(*rollout) {
		r.configure(backend)
		r.restart(r.nodes...)
		for _, node := range r.nodes {
			r.awaitProgress(node, 1, flannel)
		}
		flannel.Agent.Restart() // It reads its peers' leases again.
		flannel.Agent.Stop()
		flannel.InstallAgent(lab.Twill)
		flannel.WriteFile(lab.NetConfPath, r.cluster.NetConf())
		flannel.Agent.Start()
		r.nodes = append(r.nodes, flannel)
		r.awaitDone(backend, devices...)
	})
}

func TestChangeHalfwaySurvivesAndTurnsBack(t *testing.T) {
	t.Parallel()
	r := newRollout(t, lab.Options{}, 3)
	a, b, c := r.nodes[0], r.nodes[1], r.nodes[2]
	r.startTraffic()
	r.configure(vni2)
	r.startFromDisk(a)
	r.restart(b)
	r.awaitProgress(a, 1, c)
	r.wantRoute(r.pods[0], r.pods[1], "flannel.2")
	r.wantRoute(r.pods[0], r.pods[2], "flannel.1")
	if text, _ := a.Twill("status"); !strings.Contains(text, "to vxlan VNI 2 port 8472: 0 of 2 peers moved") && !strings.Contains(text, "1 of 2 peers moved") ||
		!strings.Contains(text, "it has not changed yet") {
		t.Errorf("the status does not tell how far the change has come:\n%s", text)
	}

	t.Log("an agent is killed")
	r.startFromDisk(a)
	r.awaitProgress(a, 1, c)
	r.stopTraffic()

	t.Log("a node reboots without the API server, and a new one joins")
	r.reboot(a)
	r.startFromDisk(a)
	d := r.cluster.AddNode()
	r.nodes, r.pods = append(r.nodes, d), append(r.pods, d.AddPod())
	r.startTraffic()
	r.wantRoute(r.pods[0], r.pods[1], "flannel.2")
	r.wantRoute(r.pods[3], r.pods[2], "flannel.1")

	r.configure("vxlan")
	r.restart(b, d, a)
	r.awaitDone("vxlan", vxlanDevices[:]...)
	r.stopTraffic()
}

func TestChangeWaitsForAFlannelNode(t *testing.T) {
	t.Parallel()
	r := newRollout(t, lab.Options{}, 2)
	flannel := addStandIn(t, r.cluster, "vxlan", 1430, lab.NodeOptions{})
	var before []flannelLease
	for _, node := range r.nodes {
		flannel.addPeer(node)
		before = append(before, leaseOf(t, r.cluster, node))
	}
	r.pods = append(r.pods, flannel.node.AddPod())
	r.startTraffic()
	r.configure("host-gw")
	r.restart(r.nodes...)
	for i, node := range r.nodes {
		r.awaitProgress(node, 1, flannel.node)
		if now := leaseOf(t, r.cluster, node); now.BackendType != "vxlan" || string(now.BackendData) != string(before[i].BackendData) {
			t.Errorf("Flannel would no longer reach %s, which publishes %+v", node, now)
		}
	}
	r.wantRoute(r.pods[0], r.pods[1], "eth0")

	t.Log("twill takes over the last node, with the new configuration")
	flannel.node.WriteFile(lab.NetConfPath, r.cluster.NetConf())
	flannel.node.Agent.Start()
	r.nodes = append(r.nodes, flannel.node)
	r.awaitDone("host-gw")
	r.stopTraffic()
}

func TestNodeThatCannotRunTheNewBackendKeepsTheOld(t *testing.T) {
	t.Parallel()
	r := newRollout(t, lab.Options{}, 3)
	a := r.nodes[0]
	a.Serve(8000)
	r.startTraffic()
	for backend, cause := range map[string]string{
		"ipip": "carries only IPv4",
		// The kernel refuses this one only when the device is set up.
		`{"Type": "vxlan", "VNI": 2, "Port": 8000}`: "address already in use",
	} {
		r.configure(backend)
		a.Agent.Stop()
		a.Agent.Launch()
		a.Agent.WaitLog(cause)
		lab.Eventually(t, func() error {
			if s, err := r.status(a); !strings.Contains(s.Unready, cause) {
				return fmt.Errorf("the node is unready because of %q: %w", s.Unready, err)
			}
			return nil
		})
		if offers := a.Annotation("backend-offers"); strings.Contains(offers, "ipip") || strings.Contains(offers, `"VNI":2`) {
			t.Errorf("the node offers what it cannot run: %s", offers)
		}
	}
	r.configure("vxlan")
	r.restart(a)
	r.awaitDone("vxlan", vxlanDevices[:]...)
	r.stopTraffic()
}
