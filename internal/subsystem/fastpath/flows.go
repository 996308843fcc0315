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
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"twill/internal/linux/conntrack"
	"twill/subnet"
)

const (
	sweepPeriod = 10 * time.Second
	// orphanTime is how long the programs go on after their agent has died.
	orphanTime = 3 * sweepPeriod
	// An idle flow is forgotten after idleTime. A TCP flow that was admitted
	// is kept for longer, because its conntrack entry may need care again.
	idleTime    = 10 * time.Second
	idleTCPTime = time.Hour
	// requestsPerSecond bounds what pods can make the agent do.
	requestsPerSecond = 10_000
)

// A flowManager admits flows, and makes up for the packets that conntrack then misses.
//
// Conntrack still sees one a second, which keeps its entry alive. But it cannot
// follow a TCP window from those. It would call later packets invalid, which
// kube-proxy drops; and having seen data but not its acknowledgement, it would
// give an idle connection five minutes and not days.
type flowManager struct {
	programs  *programs
	conntrack *conntrack.Conn
	requests  *ringbuf.Reader
	admitted  *atomic.Uint64

	timeouts  tcpTimeouts
	lastSweep time.Duration
	crowded   bool
}

// run calls started once the programs may carry packets.
func (m *flowManager) run(ctx context.Context, subnets subnet.Networks, started func()) (err error) {
	if m.conntrack, err = conntrack.Open(); err != nil {
		return err
	}
	defer m.conntrack.Close()
	if m.requests, err = ringbuf.NewReader(m.programs.Requests); err != nil {
		return fmt.Errorf("opening the programs' ring buffer: %w", err)
	}
	defer m.requests.Close()
	if err := m.adopt(ctx, subnets); err != nil {
		return err
	}
	// Leave every connection fit for the slow path, however long the agent is away.
	defer func() { err = cmp.Or(err, m.sweep(0)) }()
	defer context.AfterFunc(ctx, func() { _ = m.requests.Flush() })()
	started()

	limiter := rate.NewLimiter(requestsPerSecond, requestsPerSecond/10)
	var request ringbuf.Record
	var nextSweep time.Time
	for limiter.Wait(ctx) == nil {
		if !time.Now().Before(nextSweep) {
			if err := m.sweep(uptime() + orphanTime); err != nil {
				return err
			}
			nextSweep = time.Now().Add(min(sweepPeriod, max(m.timeouts.shortestFailing, time.Second)/4))
			m.requests.SetDeadline(nextSweep)
		}
		switch err := m.requests.ReadInto(&request); {
		case err == nil:
			if err := ignoreEnded(m.admit(request.RawSample)); err != nil {
				return fmt.Errorf("admitting a flow: %w", err)
			}
		case !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, ringbuf.ErrFlushed):
			return fmt.Errorf("reading the programs' requests: %w", err)
		}
	}
	return nil
}

// adopt cares for the connections that an agent which was killed had admitted.
func (m *flowManager) adopt(ctx context.Context, subnets subnet.Networks) (err error) {
	if m.timeouts, err = readTCPTimeouts(); err != nil {
		return err
	}
	return m.conntrack.Each(ctx, conntrack.Filter{Protocol: unix.IPPROTO_TCP, With: conntrack.Assured}, func(e conntrack.Entry) error {
		local := subnets.Contains(e.Original.Source.Addr()) || subnets.Contains(e.Reply.Source.Addr())
		if local && isEstablished(e) && e.TCPFlags[0]&e.TCPFlags[1]&conntrack.TCPLiberal != 0 {
			return ignoreEnded(m.relax(e))
		}
		return nil
	})
}

// admit looks at the flow that a request names, and admits it if it may.
func (m *flowManager) admit(request []byte) error {
	var key bpfFlowKey
	var before, flow bpfFlow
	if _, err := binary.Decode(request, binary.NativeEndian, &key); err != nil {
		return err
	}
	if err := m.programs.Flows.Lookup(&key, &before); err != nil {
		return err
	}
	if fit, err := m.refreshConntrack(&key, &before); !fit || before.Admitted {
		return err
	}
	// Its ports may have gone to another connection meanwhile.
	if err := m.programs.Flows.Lookup(&key, &flow); err != nil || flow.Born != before.Born || flow.Action.Departure.Tuple != before.Action.Departure.Tuple {
		return err
	}
	// The programs may be changing the action, so this copy of it must not count.
	flow.Admitted, flow.Action.Expires, flow.Action.Probe, flow.Action.NextProbe = true, 0, 0, 0
	if err := m.programs.Flows.Update(&key, &flow, ebpf.UpdateExist); err != nil {
		return err
	}
	m.admitted.Add(1)
	return nil
}

// refreshConntrack reports whether conntrack can do without a flow's packets, after making it so.
func (m *flowManager) refreshConntrack(key *bpfFlowKey, flow *bpfFlow) (fit bool, err error) {
	from, to := key.Tuple.decode(), flow.Action.Departure.Tuple.decode()
	c, err := m.conntrack.Get(from)
	if err != nil || !isEstablished(c) || !translates(c, from, to) {
		return false, err
	}
	err = m.relax(c)
	return err == nil, err
}

func (m *flowManager) relax(e conntrack.Entry) error {
	update := conntrack.Update{TCPFlags: conntrack.TCPLiberal, TCPFlagsMask: tcpWindowFlags}
	switch {
	case e.Original.Protocol != unix.IPPROTO_TCP:
		return nil
	case e.Timeout <= m.timeouts.longestFailing && m.timeouts.longestFailing < m.timeouts.healthy:
		update.Timeout = m.timeouts.healthy
	case e.TCPFlags[0]&tcpWindowFlags == conntrack.TCPLiberal && e.TCPFlags[1]&tcpWindowFlags == conntrack.TCPLiberal:
		return nil
	}
	return m.conntrack.Update(e.Original, update)
}

// sweep lets the programs work until a time, refreshes the entries of the flows
// that have been in use, and forgets those that are over.
func (m *flowManager) sweep(openUntil time.Duration) error {
	failure := m.programs.OpenUntil.Set(uint64(openUntil))
	if timeouts, err := readTCPTimeouts(); err == nil {
		m.timeouts = timeouts
	}
	now, kept := uptime(), uint32(0)
	err := m.programs.eachFlow(func(key *bpfFlowKey, flow *bpfFlow) {
		keep, err := m.keeps(key, flow, now)
		if keep {
			kept++
		} else {
			_ = m.programs.Flows.Delete(key) // The programs may have done so.
		}
		failure = cmp.Or(failure, ignoreEnded(err))
	})
	m.lastSweep, m.crowded = now, kept > m.programs.Flows.MaxEntries()/2
	return cmp.Or(err, failure)
}

func (m *flowManager) keeps(key *bpfFlowKey, flow *bpfFlow, now time.Duration) (bool, error) {
	seen := time.Duration(flow.Seen)
	switch {
	// The margin is for a packet that was on its way to conntrack at the last sweep.
	case flow.Admitted && seen > m.lastSweep-time.Second:
		return m.refreshConntrack(key, flow)
	case flow.Admitted && key.Tuple.Protocol == unix.IPPROTO_TCP && !m.crowded:
		return now-seen < idleTCPTime, nil
	default:
		return now-seen < idleTime, nil
	}
}

// ignoreEnded drops an error that only says that a flow has ended.
func ignoreEnded(err error) error {
	if errors.Is(err, conntrack.ErrNotFound) || errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil
	}
	return err
}
