package fastpath

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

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
	var counts map[string]linkPackets
	for index, p := range h.ports {
		if p.wanted || counts == nil && p.traffic.quiet && time.Since(h.counted) < busyWindow {
			continue
		}
		if counts == nil {
			h.counted = time.Now()
			var err error
			if counts, err = readLinkPackets(); err != nil {
				return fmt.Errorf("reading the pods' counters: %w", err)
			}
		}
		count, found := counts[p.Name]
		if !found {
			continue
		}
		age := time.Since(p.traffic.since)
		windows := uint64(max(1, age/busyWindow))
		if count.rx >= p.traffic.sent+busySent*windows || count.tx >= p.traffic.received+busyReceived*windows {
			p.wanted = true
			h.changes.Add(index)
		} else if age >= busyWindow {
			p.traffic = podTraffic{time.Now(), count.rx, count.tx, true}
		}
	}
	return nil
}

type linkPackets struct{ rx, tx uint64 }

// readLinkPackets covers every link, at a tenth of the cost of a netlink dump.
// Package procfs would leave enough garbage to make an idle agent collect it.
func readLinkPackets() (map[string]linkPackets, error) {
	const rxColumn, txColumn = 1, 9
	table, err := smallfile.Read("/proc/net/dev")
	counts := make(map[string]linkPackets, bytes.Count(table, []byte(":")))
	for line := range bytes.Lines(table) {
		name, columns, _ := bytes.Cut(line, []byte(":")) // The headings have no colon, and so no columns.
		var count linkPackets
		column := 0
		for field := range bytes.FieldsSeq(columns) {
			switch column {
			case rxColumn:
				count.rx, _ = strconv.ParseUint(string(field), 10, 64)
			case txColumn:
				count.tx, _ = strconv.ParseUint(string(field), 10, 64)
				counts[string(bytes.TrimSpace(name))] = count
			}
			column++
		}
	}
	return counts, err
}
