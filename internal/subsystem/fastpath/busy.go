package fastpath

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

	"github.com/prometheus/procfs"

	"twill/internal/smallfile"
)

// A pod gets its programs once it is busy, and not before. Attaching them and
// taking them away holds up every change to the node's links, so a pod that is
// starting, or that has nothing to gain, is left alone.
const (
	// A pod is busy if it sends or receives so many packets within busyWindow.
	// It receives all that the bridge floods while its neighbours start.
	busyWindow   = 5 * time.Second
	busySent     = 50
	busyReceived = 5000
)

// A trafficMeter tells whether the pods' counters, and the hooks, are worth
// reading. Its own cost does not depend on the number of pods.
type trafficMeter struct {
	received, carried uint64
	softnet           smallfile.Polled
}

// moved reports whether, since it last said so, the programs have carried a
// packet or the machine has received enough of them to make a pod busy.
func (m *trafficMeter) moved(programs *programs) bool {
	totals := programs.totals()
	received, carried := m.packetsReceived(), totals.Packets+totals.Wrapped
	if carried == m.carried && received-m.received < busySent {
		return false
	}
	m.received, m.carried = received, carried
	return true
}

// packetsReceived counts what any interface has received, pods' veths included.
func (m *trafficMeter) packetsReceived() (sum uint64) {
	m.softnet.Path = "/proc/net/softnet_stat"
	table, _ := m.softnet.Read() // Every kernel with a network has it.
	for cpu := range bytes.Lines(table) {
		first, _, _ := bytes.Cut(cpu, []byte(" "))
		processed, _ := strconv.ParseUint(string(first), 16, 32)
		sum += processed
	}
	return sum
}

// A podTraffic holds a pod's counts of packets at the start of a window.
type podTraffic struct {
	since          time.Time
	sent, received uint64
	// quiet says that a whole window has passed. Such a pod is looked at once a window.
	quiet bool
}

// findBusyPods marks the ports that should now get their programs.
func (h *hooks) findBusyPods() error {
	var counts procfs.NetDev
	for index, p := range h.ports {
		if p.wanted || counts == nil && p.traffic.quiet && time.Since(h.counted) < busyWindow {
			continue
		}
		if counts == nil {
			h.counted = time.Now()
			// One read covers every link, at a tenth of the cost of a netlink dump.
			self, err := procfs.Self()
			if err == nil {
				counts, err = self.NetDev()
			}
			if err != nil {
				return fmt.Errorf("reading the pods' counters: %w", err)
			}
		}
		count, found := counts[p.Name]
		if !found {
			continue
		}
		age := time.Since(p.traffic.since)
		windows := uint64(max(1, age/busyWindow))
		if count.RxPackets >= p.traffic.sent+busySent*windows || count.TxPackets >= p.traffic.received+busyReceived*windows {
			p.wanted = true
			h.changes.Add(index)
		} else if age >= busyWindow {
			p.traffic = podTraffic{time.Now(), count.RxPackets, count.TxPackets, true}
		}
	}
	return nil
}
