//go:build kernels

package backends

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/lab"
	"twill/internal/lab/vm"
	"twill/internal/subsystem/fastpath"
)

// newRolloutWithFastPath turns the fast path back on in a guest. Before Linux 6.6 its first
// attachment to a link drops packets, so that comes before the traffic that counts.
func newRolloutWithFastPath(t *testing.T, options lab.Options, count int) *rollout {
	options.Flags = append(options.Flags, "--fast-path=auto")
	r := newRollout(t, options, count)
	r.startTraffic()
	for _, pod := range r.pods {
		lab.Eventually(t, func() error {
			s, err := r.status(pod.Node)
			isPort := func(i fastpath.Interface) bool { return i.Name == pod.Result.Interfaces[1].Name }
			if found := fastpath.Section.Of(s); !found.On || !slices.ContainsFunc(found.Interfaces, isPort) {
				return fmt.Errorf("the fast path on %s is %+v: %w", pod.Node, found, err)
			}
			return nil
		})
	}
	for _, stream := range r.streams {
		stream.Halt()
	}
	r.step("the fast path is on")
	return r
}

// Older kernels check routes in other ways, and attach the fast path with a qdisc.
func TestChangeOnTheOldestKernel(t *testing.T) {
	t.Parallel()
	if lab.Rerun(t, vm.Linux61) {
		return
	}
	newRolloutWithFastPath(t, lab.Options{Backend: "host-gw"}, 3).losesNothing(func(r *rollout) {
		r.changeTo("vxlan", vxlanDevices[:]...)
		r.changeTo(port4789, vxlanDevices[:]...)
	})
}

func TestChangeFromIPIPToGRE(t *testing.T) {
	t.Parallel()
	if lab.RerunFor(t, "ipip", "gre") {
		return
	}
	r := newRolloutWithFastPath(t, lab.Options{Backend: "ipip", Families: lab.IPv4Only, Etcd: true}, 3)
	r.losesNothing(func(*rollout) { r.changeTo("gre", "flannel.gre") })
}

func TestChangeToWireGuardBesideFlannel(t *testing.T) {
	lab.NeedFlannel(t)
	t.Parallel()
	if lab.RerunFor(t, "wireguard") {
		return
	}
	newRollout(t, lab.Options{}, 2).changesBesideFlannel(wireGuard, wgDevices[:]...)
}

func TestChangeOfWireGuardsMTU(t *testing.T) {
	t.Parallel()
	if lab.RerunFor(t, "wireguard") {
		return
	}
	newRollout(t, lab.Options{Backend: "wireguard"}, 3).losesNothing(func(r *rollout) { r.narrowsAndWidens("wireguard", 80) })
}

func TestEncryptionTurnsOnAndOff(t *testing.T) {
	t.Parallel()
	if lab.RerunFor(t, "wireguard") {
		return
	}
	r := newRolloutWithFastPath(t, lab.Options{}, 3)
	a, b, c := r.nodes[0], r.nodes[1], r.nodes[2]
	inClear := watchClear(a, b)
	r.startTraffic()

	t.Log("a pair stays where it is while WireGuard's port is closed")
	b.Run("nft", "add table inet block; add chain inet block in { type filter hook input priority 0; }; add rule inet block in udp dport 51820 drop")
	r.configure(wireGuard)
	r.restart(a, b)
	lab.Eventually(t, func() error {
		if change := r.awaitProgress(a, 0, b, c); !change.Waiting[0].Clear || !strings.Contains(change.Waiting[0].Reason, "no handshake") {
			return fmt.Errorf("%s reports %+v", a, change)
		}
		return nil
	})
	b.Run("nft", "delete table inet block")
	r.step("the port is open")
	if change := r.awaitProgress(a, 1, c); !change.Waiting[len(change.Waiting)-1].Clear {
		t.Errorf("%s does not report %s as in clear: %+v", a, c, change)
	}
	r.awaitProgress(b, 1, c)
	r.stopTraffic()

	t.Log("what may be for an unknown node's pod does not leave in clear")
	for _, family := range lab.DualStack {
		unknown := netip.AddrPortFrom(r.cluster.Subnet(family, 200).Addr().Next(), lab.EchoPort)
		if _, err := r.pods[0].Dial("tcp", unknown); !errors.Is(err, unix.EHOSTUNREACH) {
			t.Errorf("want a refusal, got %v", err)
		}
	}

	refusesAbsentPods := func() bool { return strings.Contains(a.Run("nft", "list table inet twill"), "peer-subnets") }
	if !refusesAbsentPods() {
		t.Error("the firewall has no set of the peers' subnets")
	}

	t.Log("an encrypted pair stays so through a reboot, and a change back that is not allowed")
	before := inClear()
	if before == "0" {
		t.Error("the counter missed the traffic in VXLAN")
	}
	stream := r.pods[0].StreamEvery(pace(), r.pods[1].Echo(lab.IPv4))
	// A real node has no pods before its agent is up.
	a.Sh("ip route add unreachable %s metric 99999", r.cluster.Network(lab.IPv4))
	r.reboot(a)
	r.configure("vxlan")
	a.Agent.Launch()
	a.Agent.WaitLog("would no longer be encrypted")
	stream.WaitFlowing()
	stream.Halt()
	a.Sh("ip route del unreachable %s metric 99999", r.cluster.Network(lab.IPv4))
	r.startTraffic()
	r.configure(wireGuard)
	r.restart(a, c)
	r.awaitDone(wireGuard, wgDevices[:]...)
	if refusesAbsentPods() {
		t.Error("the firewall still lists the peers' subnets, though one route now takes the whole network")
	}
	if after := inClear(); after != before {
		t.Errorf("the count of packets in clear went from %s to %s", before, after)
	}

	for _, node := range r.nodes {
		node.Agent.Args = append(node.Agent.Args, "--allow-backend-change")
	}
	r.changeTo("vxlan", vxlanDevices[:]...)
	r.stopTraffic()
}

func TestWireGuardsKeysAndModeChange(t *testing.T) {
	t.Parallel()
	if lab.RerunFor(t, "wireguard") {
		return
	}
	r := newRolloutWithFastPath(t, lab.Options{Backend: "wireguard", Etcd: true}, 3)
	a := r.nodes[0]
	r.startTraffic()

	t.Log("one node's key")
	key, err := wgtypes.GeneratePrivateKey()
	if err != nil {
		t.Fatal(err)
	}
	a.Agent.Stop()
	a.Sh("rm /var/lib/twill/wgkey; echo %s >/var/lib/twill/wgkey", key)
	a.Agent.Start()
	a.Agent.WaitLog(`closed the old backend" backend="wireguard mode separate (interim)`)
	r.awaitDone("wireguard", wgDevices[:]...)
	if got := wireGuardDevice(a).PublicKey; got != key.PublicKey() {
		t.Errorf("the device has the key %s, want %s", got, key.PublicKey())
	}

	r.changeTo(`{"Type": "wireguard", "Mode": "ipv4", "PSK": "`+presharedKey+`"}`, "flannel-wg")
	if got := wireGuardDevice(a).Peers[0].PresharedKey.String(); got != presharedKey {
		t.Error("the device lacks the preshared key")
	}

	r.changeTo(`{"Type": "wireguard", "Mode": "ipv4", "PSK": "`+presharedKey+`", "ListenPort": 52000}`, "flannel-wg")
	if got := wireGuardDevice(a).ListenPort; got != 52000 {
		t.Errorf("the device listens on port %d", got)
	}
	r.stopTraffic()
	for _, secret := range []string{presharedKey, key.String()} {
		if strings.Contains(a.Agent.FullLog(), secret) {
			t.Error("the log holds a secret")
		}
	}
}
