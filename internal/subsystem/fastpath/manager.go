package fastpath

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"twill/internal/linux/conntrack"
	"twill/internal/linux/tc"
	"twill/internal/subsystem/fastpath/hostrules"
)

const (
	// leaseTime is how long the programs go on after the agent last looked at the node.
	leaseTime   = time.Second
	renewPeriod = leaseTime / 4
	// quietTime is how long after the pods' last packet the lease is still renewed.
	quietTime   = 5 * time.Second
	sweepPeriod = 10 * time.Second
)

type counts struct{ admitted, tableFull atomic.Uint64 }

// A flowManager does for the programs what needs conntrack or a view of the node: it
// renews their lease, admits flows, and makes up for the packets that conntrack misses.
// On a node whose pods are silent it sleeps.
type flowManager struct {
	programs  *programs
	counts    *counts
	bpfDir    string
	layout    func() layout
	setLimits func(limits)

	conntrack *conntrack.Conn
	requests  *ringbuf.Reader
	changes   *changeWatch
	rules     *hostrules.Reader
	bypassed  bypassWatch

	settings settings
	// unannounced holds the IDs of entries whose deletion may cause no event. It is nil if there are too many.
	unannounced map[uint32]bool
	// failing holds the flows whose entries have the short timeout.
	failing    map[bpfFlowKey]bool
	lastChange time.Duration
	lastSweep  time.Duration
	// streamsRefreshed is the time before which the UDP flows that went idle have been seen to.
	streamsRefreshed time.Duration
	// aside says that the last look found a reason to carry nothing.
	aside bool
	// flows is at least the number in the table.
	flows int
	// full says that a flow has found no room since the last sweep, so idle ones must make way.
	full bool
}

// run calls started once the programs may carry packets.
func (m *flowManager) run(ctx context.Context, started func()) (err error) {
	if m.settings, err = readSettings(); err != nil {
		return err
	}
	if m.conntrack, err = conntrack.Open(); err != nil {
		return err
	}
	defer m.conntrack.Close()
	if m.changes, err = watchChanges(); err != nil {
		return err
	}
	defer m.changes.close()
	if m.rules, err = hostrules.Open(); err != nil {
		return err
	}
	defer m.rules.Close()
	if m.bypassed.attacher, err = tc.NewAttacher(tc.FastPath, m.bpfDir); err != nil {
		return err
	}
	defer m.bypassed.attacher.Close()
	if m.requests, err = ringbuf.NewReader(m.programs.Requests); err != nil {
		return fmt.Errorf("opening the programs' ring buffer: %w", err)
	}
	defer m.requests.Close()
	if err := m.listUnannounced(ctx); err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, m.stop()) }()
	defer context.AfterFunc(ctx, func() { _ = m.requests.Flush() })()

	m.flows, m.failing = 1, map[bpfFlowKey]bool{} // An earlier run may have left flows.
	if err := m.renew(); err != nil {
		return err
	}
	started()
	for ctx.Err() == nil {
		if err := m.turn(); err != nil {
			return err
		}
	}
	return nil
}

// turn waits until something is due, and does it.
func (m *flowManager) turn() error {
	isActive := func() bool { return uptime()-timeIn(m.programs.LastPacket) < quietTime }
	if !isActive() {
		m.grant(0, limits{}) // The programs wake the agent only while they have no lease.
	}
	var deadline time.Time
	if isActive() {
		deadline = time.Now().Add(renewPeriod)
	} else if m.flows > 0 || m.aside {
		deadline = time.Now().Add(m.lastSweep + m.sweepPeriod() - uptime() + renewPeriod)
	}
	if err := m.serveRequests(deadline); err != nil {
		return err
	}
	if isActive() {
		if err := m.renew(); err != nil {
			return err
		}
	} else if m.aside { // So that the status does not name a rule that has gone.
		if _, err := m.look(); err != nil {
			return err
		}
	}
	if err := m.settleYoung(uptime() - youth - clockStep); err != nil {
		return err
	}
	if uptime()-m.lastSweep >= m.sweepPeriod() {
		return m.sweep(uptime() - m.settings.stream/4)
	}
	return nil
}

func (m *flowManager) sweepPeriod() time.Duration {
	return min(sweepPeriod, max(m.settings.shortest, time.Second)/4)
}

// serveRequests waits for the deadline or for the programs' call, and then serves
// what they have asked for, but not for so long that the lease would lapse.
func (m *flowManager) serveRequests(deadline time.Time) error {
	m.requests.SetDeadline(deadline)
	var record ringbuf.Record
	for began := time.Duration(0); began == 0 || uptime()-began < renewPeriod; {
		err := m.requests.ReadInto(&record)
		if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, ringbuf.ErrFlushed) {
			return nil
		}
		var request bpfRequest
		if err == nil {
			_, err = binary.Decode(record.RawSample, binary.NativeEndian, &request)
		}
		if err != nil {
			return fmt.Errorf("reading the programs' requests: %w", err)
		}
		if began == 0 {
			began = uptime()
			m.requests.SetDeadline(time.Now())
		}
		switch request.Kind {
		case bpfRequestKindREQUEST_ADMISSION:
			err = m.admit(request.In, request.Out)
		case bpfRequestKindREQUEST_REFRESH:
			var flow bpfFlow
			if err = m.programs.Flows.Lookup(&request.In, &flow); err == nil {
				_, err = m.refreshConntrack(&request.In, &flow, true)
			}
		}
		if err = ignoreEnded(err); err != nil {
			return fmt.Errorf("managing a flow: %w", err)
		}
	}
	return nil
}

// stop leaves every connection fit for the slow path, however long the agent is away.
func (m *flowManager) stop() error {
	m.grant(0, limits{})
	time.Sleep(clockStep) // For packets that are on their way.
	return errors.Join(m.settleYoung(uptime()+1), m.sweep(uptime()))
}

// ignoreEnded drops an error that only says that a flow has ended.
func ignoreEnded(err error) error {
	if errors.Is(err, conntrack.ErrNotFound) || errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil
	}
	return err
}
