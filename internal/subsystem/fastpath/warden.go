package fastpath

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"twill/internal/journal"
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

// The warden admits flows, and stands in for the packets that conntrack then misses.
//
// Conntrack still sees one a second, which keeps its entry alive. But it cannot
// follow a TCP window from those. It would call later packets invalid, which
// kube-proxy drops; and having seen data but not its acknowledgement, it would
// give an idle connection five minutes and not days.
type warden struct {
	programs  *programs
	conntrack conntrack
	requests  *ringbuf.Reader
	admitted  *atomic.Uint64
	journal   *journal.Journal

	timeouts  tcpTimeouts
	lastSweep time.Duration
	crowded   bool
	// trouble is the first error since the last sweep.
	trouble error
}

// tcpTimeouts are conntrack's for an established connection: in good health,
// and the longer and the shorter of the two for one that seems to be failing.
type tcpTimeouts struct{ healthy, longestFailing, shortestFailing time.Duration }

func newWarden(programs *programs, admitted *atomic.Uint64, journal *journal.Journal) (*warden, error) {
	conntrack, err := openConntrack()
	if err != nil {
		return nil, err
	}
	requests, err := ringbuf.NewReader(programs.Requests)
	if err != nil {
		conntrack.socket.Close()
		return nil, fmt.Errorf("opening the programs' ring buffer: %w", err)
	}
	return &warden{programs: programs, conntrack: conntrack, requests: requests, admitted: admitted, journal: journal}, nil
}

func (w *warden) close() {
	_ = w.requests.Close()
	w.conntrack.socket.Close()
}

func (w *warden) run(ctx context.Context, subnets [2]netip.Prefix) error {
	if err := w.adopt(subnets[:]); err != nil {
		return err
	}
	// Leave every connection fit for the slow path, however long the agent is away.
	defer w.sweep(0)
	defer context.AfterFunc(ctx, func() { _ = w.requests.Flush() })()

	limiter := rate.NewLimiter(requestsPerSecond, requestsPerSecond/10)
	var request ringbuf.Record
	var nextSweep time.Time
	for limiter.Wait(ctx) == nil {
		if !time.Now().Before(nextSweep) {
			w.sweep(uptime() + orphanTime)
			nextSweep = time.Now().Add(min(sweepPeriod, max(w.timeouts.shortestFailing, time.Second)/4))
			w.requests.SetDeadline(nextSweep)
		}
		switch err := w.requests.ReadInto(&request); {
		case err == nil:
			w.note(w.answer(request.RawSample))
		case !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, ringbuf.ErrFlushed):
			return fmt.Errorf("reading the programs' requests: %w", err)
		}
	}
	return nil
}

// adopt cares for the connections that an agent which was killed had admitted.
func (w *warden) adopt(subnets subnet.Networks) error {
	var orphans []connection
	err := w.conntrack.each(func(c connection) {
		local := subnets.Contains(c.original.src.Addr()) || subnets.Contains(c.reply.src.Addr())
		if local && c.established() && c.tcpFlags[0]&c.tcpFlags[1]&tcpLiberal != 0 && len(orphans) < int(w.programs.Flows.MaxEntries()) {
			orphans = append(orphans, c)
		}
	})
	if err != nil {
		return fmt.Errorf("reading conntrack: %w; load the module nf_conntrack_netlink", err)
	}
	if w.timeouts, err = readTCPTimeouts(); err != nil {
		return err
	}
	for _, c := range orphans {
		w.note(w.relax(c))
	}
	return nil
}

// answer looks at the flow that a request names, and admits it if it may.
func (w *warden) answer(request []byte) error {
	var key bpfFlowKey
	var before, flow bpfFlow
	if _, err := binary.Decode(request, binary.NativeEndian, &key); err != nil {
		return err
	}
	if err := w.programs.Flows.Lookup(&key, &before); err != nil {
		return err
	}
	if fit, err := w.tend(&key, &before); !fit || before.Admitted {
		return err
	}
	// Its ports may have gone to another connection meanwhile.
	if err := w.programs.Flows.Lookup(&key, &flow); err != nil || flow.Born != before.Born || flow.Lesson.Departure.Tuple != before.Lesson.Departure.Tuple {
		return err
	}
	// The programs may be changing the lesson, so this copy of it must not count.
	flow.Admitted, flow.Lesson.Expires, flow.Lesson.Ticket, flow.Lesson.NextTicket = true, 0, 0, 0
	if err := w.programs.Flows.Update(&key, &flow, ebpf.UpdateExist); err != nil {
		return err
	}
	w.admitted.Add(1)
	return nil
}

// tend reports whether conntrack can do without a flow's packets, after making it so.
func (w *warden) tend(key *bpfFlowKey, flow *bpfFlow) (fit bool, err error) {
	from, to := key.Tuple.decode(), flow.Lesson.Departure.Tuple.decode()
	c, err := w.conntrack.get(from)
	if err != nil || !c.established() || !c.translates(from, to) {
		return false, err
	}
	err = w.relax(c)
	return err == nil, err
}

func (w *warden) relax(c connection) error {
	if c.original.protocol != unix.IPPROTO_TCP {
		return nil
	}
	if c.timeout <= w.timeouts.longestFailing && w.timeouts.longestFailing < w.timeouts.healthy {
		return w.conntrack.relax(c.original, w.timeouts.healthy)
	}
	if c.tcpFlags[0]&tcpWindowFlags != tcpLiberal || c.tcpFlags[1]&tcpWindowFlags != tcpLiberal {
		return w.conntrack.relax(c.original, 0)
	}
	return nil
}

// sweep lets the programs work until a time, tends the flows that have been in
// use, and forgets those that are over.
func (w *warden) sweep(openUntil time.Duration) {
	w.note(w.programs.OpenUntil.Set(uint64(openUntil)))
	if timeouts, err := readTCPTimeouts(); err == nil {
		w.timeouts = timeouts
	}
	now, kept := uptime(), uint32(0)
	w.note(w.programs.eachFlow(func(key *bpfFlowKey, flow *bpfFlow) {
		if w.keeps(key, flow, now) {
			kept++
		} else {
			w.note(w.programs.Flows.Delete(key))
		}
	}))
	w.lastSweep, w.crowded = now, kept > w.programs.Flows.MaxEntries()/2
	w.journal.Report(subject, w.trouble)
	w.trouble = nil
}

func (w *warden) keeps(key *bpfFlowKey, flow *bpfFlow, now time.Duration) bool {
	seen := time.Duration(flow.Seen)
	switch {
	// The margin is for a packet that was on its way to conntrack at the last sweep.
	case flow.Admitted && seen > w.lastSweep-time.Second:
		fit, err := w.tend(key, flow)
		w.note(err)
		return fit
	case flow.Admitted && key.Tuple.Protocol == unix.IPPROTO_TCP && !w.crowded:
		return now-seen < idleTCPTime
	default:
		return now-seen < idleTime
	}
}

// note keeps an error to report, unless it only says that a flow has ended.
func (w *warden) note(err error) {
	if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, ebpf.ErrKeyNotExist) {
		w.trouble = cmp.Or(w.trouble, fmt.Errorf("tending a flow: %w; it stays on the slow path", err))
	}
}

func readTCPTimeouts() (tcpTimeouts, error) {
	var values [3]time.Duration
	for i, name := range [...]string{"established", "unacknowledged", "max_retrans"} {
		text, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_" + name)
		seconds, parseErr := strconv.Atoi(strings.TrimSpace(string(text)))
		if err = cmp.Or(err, parseErr); err != nil {
			return tcpTimeouts{}, fmt.Errorf("reading conntrack's timeouts: %w; load the module nf_conntrack", err)
		}
		values[i] = time.Duration(seconds) * time.Second
	}
	return tcpTimeouts{values[0], max(values[1], values[2]), min(values[1], values[2])}, nil
}
