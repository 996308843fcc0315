package backends

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"twill/internal/backendset"
	"twill/internal/lab"
)

// awaitMTU waits until a pod sends and accepts so much, and its node waits for these peers.
func (r *rollout) awaitMTU(pod *lab.Pod, send, accept int, waiting ...string) {
	r.Helper()
	lab.Eventually(r, func() error {
		s, err := r.status(pod.Node)
		var found []string
		if change := backendset.MTUProgress.Of(s); change != nil {
			found = change.Waiting
		}
		if s.MTU != send || s.ReceiveMTU != accept || !slices.Equal(found, waiting) {
			return fmt.Errorf("%s sends %d bytes, accepts %d and waits for %s: %w", pod.Node, s.MTU, s.ReceiveMTU, found, err)
		}
		link, err := pod.Netlink().LinkByName("eth0")
		if err == nil && link.Attrs().MTU != accept {
			err = fmt.Errorf("%s has the MTU %d, want %d", pod, link.Attrs().MTU, accept)
		}
		return err
	})
}

// narrowsAndWidens follows the steps in docs/backends.md. Overhead is the backend's.
func (r *rollout) narrowsAndWidens(kind string, overhead int) {
	a, b, c := r.nodes[0], r.nodes[1], r.nodes[2]
	small, usual, large := 1400-overhead, 1500-overhead, 1600-overhead
	setUnderlay := func(mtu int, nodes ...*lab.Node) {
		for _, node := range nodes {
			node.Sh("ip link set eth0 mtu %d", mtu)
		}
	}
	awaitAll := func(mtu int) {
		r.Helper()
		for _, pod := range r.pods {
			r.awaitMTU(pod, mtu, mtu)
		}
	}

	r.configure(fmt.Sprintf(`{"Type": %q, "MTU": 1400}`, kind))
	r.restart(a)
	r.awaitMTU(r.pods[0], small, usual, b.Name, c.Name)
	a.Agent.Kill()
	a.Agent.Start()
	late := a.AddPod()
	r.awaitMTU(late, small, usual, b.Name, c.Name)
	r.streams["an old pod and a new one"] = r.pods[2].StreamEvery(pace(), late.Echo(lab.IPv4)).FullSize()
	if report, _ := a.Twill("doctor"); strings.Contains(report, "larger MTU") {
		r.Errorf("doctor takes the change for a fault:\n%s", report)
	}
	r.restart(b, c)
	awaitAll(small)
	r.awaitMTU(late, small, small)
	r.step("the underlay narrows, and widens again")
	setUnderlay(1400, a, b, c)
	setUnderlay(1500, a, b, c)

	r.configure(kind)
	r.restart(a, b)
	r.awaitMTU(r.pods[0], small, usual, c.Name)
	r.restart(c)
	awaitAll(usual)

	r.step("the underlay widens")
	setUnderlay(1600, a, b)
	r.awaitMTU(r.pods[0], usual, large, c.Name)
	// A limit that grew with the link would let large packets out until the agent had put it back.
	routes := r.pods[0].Sh("ip link set eth0 mtu %d; ip link set eth0 mtu %d; ip -6 route show default", usual, large)
	if !strings.Contains(routes, fmt.Sprint(" ", usual, " ")) {
		r.Errorf("the pod's route has not kept its limit: %s", routes)
	}
	setUnderlay(1600, c)
	awaitAll(large)
}

func TestChangeOfMTULosesNoPacket(t *testing.T) {
	t.Parallel()
	newRollout(t, lab.Options{}, 3).losesNothing(func(r *rollout) {
		r.narrowsAndWidens("vxlan", 70)
		r.awaitDone("vxlan", vxlanDevices[:]...)
	})
}
