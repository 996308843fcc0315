package cni_test

import (
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"twill/internal/lab"
)

const flannelWithLimits = `{"type": "flannel", "strictCheck": true, "capabilities": {"bandwidth": true}}`

// annotated is what containerd makes of a pod's annotations.
func annotated(ingress, egress uint64) map[string]uint64 {
	limits := map[string]uint64{}
	for direction, rate := range map[string]uint64{"Ingress": ingress, "Egress": egress} {
		if rate != 0 {
			limits[direction+"Rate"], limits[direction+"Burst"] = rate, math.MaxUint32
		}
	}
	return limits
}

// transfer returns how long some bytes take over TCP. A busy machine only makes that longer.
func transfer(t *testing.T, from, to *lab.Host, size int64) time.Duration {
	t.Helper()
	var listener net.Listener
	to.Must(func() (err error) {
		listener, err = net.Listen("tcp4", net.JoinHostPort(to.IPs[0].String(), "0"))
		return err
	})
	defer listener.Close()
	start := time.Now()
	sender, err := from.DialContext(t.Context(), "tcp", listener.Addr().String())
	must(t, err)
	defer sender.Close()
	receiver, err := listener.Accept()
	must(t, err)
	defer receiver.Close()
	must(t, receiver.SetDeadline(start.Add(lab.Patience)))
	go func() { _, _ = sender.Write(make([]byte, size)) }() // The receiver notices a failure.
	_, err = io.CopyN(io.Discard, receiver, size)
	must(t, err)
	return time.Since(start)
}

func TestAnnotationsLimitAPodWithTheDefaultConflist(t *testing.T) {
	t.Parallel()
	// At 16 Mbit/s, this takes 0.9 s after the burst.
	const rate, size, least = 16_000_000, 2_000_000, 800 * time.Millisecond
	nodes := lab.New(t, lab.Options{Etcd: true}).AddNodes(2)
	for _, n := range nodes {
		if !strings.Contains(os.Getenv("TWILL_AGENT_FLAGS"), "fast-path=off") {
			n.Agent.WaitLog("the fast path is on")
		}
	}
	remote, neighbour := nodes[1].AddPod(), nodes[0].AddPod()
	wantNoText(t, nodes[0].Sh("tc qdisc; ip link"), "tbf", "bwp")
	receiver, sender := nodes[0].NewPod(), nodes[0].NewPod()
	receiver.Runtime.CapabilityArgs["bandwidth"], sender.Runtime.CapabilityArgs["bandwidth"] = annotated(rate, 0), annotated(0, rate)
	must(t, receiver.Add())
	must(t, sender.Add())
	lab.Mesh(t, remote, receiver, sender)
	for _, pair := range [][2]*lab.Pod{{remote, receiver}, {neighbour, receiver}, {sender, remote}, {sender, neighbour}} {
		if took := transfer(t, pair[0].Host, pair[1].Host, size); took < least {
			t.Errorf("%s sent %d bytes to %s in %s", pair[0], size, pair[1], took)
		}
	}
	sender.Remove()
	wantNoText(t, nodes[0].Sh("ip link"), "bwp")
}

func TestBandwidthSetsWhatTheReferenceDoes(t *testing.T) {
	t.Parallel()
	const entry = `{"type": "bandwidth", "capabilities": {"bandwidth": true}, "ingressRate": 8000000, "ingressBurst": 800000, "egressRate": 4000000, "egressBurst": 400000}`
	var queues [2]string
	for i := range queues {
		n := newNode(t)
		n.version = referenceVersion
		n.use(flannelAlone, entry)
		use := [2]func(...string){n.useTwill, n.useReference}
		use[i]("bandwidth")
		p := n.newPod()
		p.CapabilityArgs["bandwidth"] = annotated(1000, 1000)
		must(t, p.add())
		queues[i] = n.Sh("tc qdisc show dev %s; tc qdisc show dev %s", p.veth(), p.result.Interfaces[3].Name)
		// Each plugin can check and delete the other's work.
		n.useTwill("bandwidth")
		must(t, p.check())
		use[1-i]("bandwidth")
		must(t, p.del())
		n.wantClean()
	}
	wantText(t, queues[0], "rate 8Mbit", "rate 4Mbit")
	wantEqual(t, "twill's queues", queues[0], queues[1])
}

func TestLimitsEndWithTheirPod(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	n.use(flannelWithLimits)
	limited := func() *pod {
		p := n.newPod()
		p.CapabilityArgs["bandwidth"] = annotated(1e9, 1e9)
		must(t, p.add())
		return p
	}
	devices := func() int { return strings.Count(n.Sh("ip -brief link"), "bwp") }
	first, reclaimed, collected, handedBack := limited(), limited(), limited(), limited()
	second := first.withInterface("net1")
	must(t, second.add())
	reclaimed.vanish()
	last := limited()
	wantEqual(t, "the devices, one of them reclaimed", devices(), 5)

	must(t, second.del())
	must(t, first.check())
	n.Sh("tc qdisc del dev %s ingress", first.veth())
	wantError(t, first.check(), types.ErrInternal, "does not pass")

	// Flannel's plugin would run what the saved configuration names.
	saved := n.Sh("cat %s/%s", savedDir, handedBack.ContainerID)
	wantText(t, saved, `"type":"twill-bridge"`)
	_, err := handedBack.call("twill-bridge", "DEL", saved)
	must(t, err)
	wantEqual(t, "the devices after two DELs", devices(), 3)

	collected.vanish()
	must(t, n.gc(last))
	must(t, last.del())
	n.wantClean()
}

func TestBadLimitsAreRefused(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(flannelWithLimits)
	for key, value := range map[string]int64{"ingressRate": 1000, "egressBurst": 1000, "egressRate": -1} {
		p := n.newPod()
		p.CapabilityArgs["bandwidth"] = map[string]int64{key: value}
		wantText(t, fmt.Sprint(p.add()), key)
		must(t, p.del())
	}
	n.wantClean()
}
