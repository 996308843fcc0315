package fastpath

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"twill/internal/linux/conntrack"
	"twill/subnet"
)

const (
	// idleTime is how long an idle flow is kept. Packets, retransmissions too, have it admitted again.
	idleTime = time.Minute
	// unansweredTime is how long data must wait before its connection counts as failing.
	unansweredTime = 2 * time.Second
)

// involvesPod is true for every connection that the programs may take.
func involvesPod(e conntrack.Entry, networks subnet.Networks) bool {
	return networks.Contains(e.Original.Source.Addr()) || networks.Contains(e.Reply.Source.Addr())
}

// listUnannounced notes the entries that are older than the subscription to deletions.
// By default the kernel sends events only about entries that began while someone listened.
func (m *flowManager) listUnannounced(ctx context.Context) error {
	l := m.layout()
	m.unannounced = map[uint32]bool{}
	return m.conntrack.Each(ctx, conntrack.Filter{}, func(e conntrack.Entry) error {
		if len(m.unannounced) == int(m.programs.Flows.MaxEntries()) {
			m.unannounced = nil
		}
		if m.unannounced != nil && involvesPod(e, l.networks[:]) && (e.Original.Protocol == unix.IPPROTO_UDP || e.TCPState <= conntrack.TCPEstablished) {
			m.unannounced[e.ID] = true
		}
		return nil
	})
}

// admit admits both directions of a connection, if conntrack can do without its packets.
//
// Conntrack cannot follow a TCP window from the few that it still sees. It would call
// them invalid, which kube-proxy drops, so it is told not to check.
func (m *flowManager) admit(in, out bpfFlowKey) error {
	from, to := in.Tuple.decode(), out.Tuple.decode()
	e, err := m.conntrack.Get(from)
	if err != nil || !isEstablished(e) || !translates(e, from, to) {
		return err
	}
	if from.Protocol == unix.IPPROTO_TCP {
		if err := m.relax(e); err != nil {
			return err
		}
	}
	watched, now := m.unannounced != nil && !m.unannounced[e.ID], uint64(uptime())
	there := bpfFlow{To: out.Tuple, ReplyIfindex: out.Ifindex, Watched: watched, Admitted: now}
	back := bpfFlow{To: in.Tuple.reversed(), ReplyIfindex: in.Ifindex, Watched: watched, Admitted: now}
	return errors.Join(m.insert(in, &there), m.insert(there.replyKey(), &back))
}

func (m *flowManager) insert(key bpfFlowKey, flow *bpfFlow) error {
	switch err := m.programs.Flows.Update(&key, flow, ebpf.UpdateNoExist); {
	case err == nil:
		m.flows++
		m.counts.admitted.Add(1)
	case errors.Is(err, unix.E2BIG) || errors.Is(err, unix.ENOMEM):
		m.full = true
		m.counts.tableFull.Add(1)
	case !errors.Is(err, ebpf.ErrKeyExist): // The other direction asked too.
		return err
	}
	return nil
}

// relax makes an entry that of a healthy connection whose window is not checked.
func (m *flowManager) relax(e conntrack.Entry) error {
	update := relaxed
	if e.Timeout <= m.settings.failing || (e.TCPFlags[0]|e.TCPFlags[1])&conntrack.TCPUnacknowledged != 0 {
		update.Timeout = m.settings.healthy
	}
	return m.conntrack.Update(e.Original, update)
}

// isFailing reports whether a flow's data has gone unanswered for a while.
func isFailing(flow, reply *bpfFlow, now time.Duration) bool {
	unacknowledged := reply.Seen == 0 || int32(reply.Ack-flow.End) < 0
	return flow.Advanced != 0 && unacknowledged && now-time.Duration(max(flow.Advanced, reply.Seen)) >= unansweredTime
}

// refreshConntrack gives a TCP flow's entry the timeout that it would have if conntrack saw
// every packet: minutes while data goes unanswered, and otherwise days. Unless conntrack
// has been shown a packet, it has the days already.
func (m *flowManager) refreshConntrack(key *bpfFlowKey, flow *bpfFlow, shown bool) (failing bool, err error) {
	now, replyKey := uptime(), flow.replyKey()
	var reply bpfFlow
	if err := ignoreEnded(m.programs.Flows.Lookup(&replyKey, &reply)); err != nil {
		return false, err
	}
	failing = isFailing(flow, &reply, now) || isFailing(&reply, flow, now)
	if !failing && !shown {
		return false, nil
	}
	e, err := m.conntrack.Get(key.Tuple.decode())
	if err != nil || !isEstablished(e) {
		return false, err
	}
	if !failing {
		return false, m.relax(e)
	}
	m.failing[*key] = true
	// The flag keeps retransmissions from restoring the long timeout, with or without an agent.
	update := relaxed
	update.TCPFlags |= conntrack.TCPUnacknowledged
	update.Timeout = max(time.Second, m.settings.failing-(now-time.Duration(max(flow.Seen, reply.Seen))))
	if e.Timeout <= update.Timeout {
		update.Timeout = 0
	}
	return true, m.conntrack.Update(e.Original, update)
}

// refreshStream counts a UDP flow's timeout from its last packet, which conntrack may have missed.
func (m *flowManager) refreshStream(key *bpfFlowKey, flow *bpfFlow) error {
	if flow.Packets == 0 || time.Duration(flow.Seen) < time.Duration(flow.Admitted)+udpStreamAge {
		return nil
	}
	e, err := m.conntrack.Get(key.Tuple.decode())
	if left := m.settings.stream - (uptime() - time.Duration(flow.Seen)); err == nil && isEstablished(e) && left >= e.Timeout+time.Second {
		return m.conntrack.Update(e.Original, conntrack.Update{Timeout: left})
	}
	return err
}

// sweep refreshes the entries of the flows that have stalled or gone idle, and forgets those
// that are over. A UDP flow has gone idle if it has had no packet since idleSince.
func (m *flowManager) sweep(idleSince time.Duration) error {
	settings, err := readSettings()
	if err != nil {
		return err
	}
	now, since, idleTime := uptime(), m.lastSweep, idleTime
	if m.full {
		idleTime, m.full = sweepPeriod, false
	}
	refreshedUpTo := m.streamsRefreshed
	m.settings, m.lastSweep, m.streamsRefreshed = settings, now, idleSince
	if m.flows == 0 {
		return nil
	}
	m.flows = 0
	wasFailing := m.failing
	m.failing = map[bpfFlowKey]bool{}
	err = each(m.programs.Flows, func(key *bpfFlowKey, flow *bpfFlow) (err error) {
		seen, advanced := time.Duration(max(flow.Seen, flow.Admitted)), time.Duration(flow.Advanced)
		// The margin is for a packet that was on its way to conntrack at the last sweep.
		shown := flow.Shown != 0 && time.Duration(flow.Shown) > since-time.Second
		stalled := advanced != 0 && now-advanced >= unansweredTime && seen > since-unansweredTime
		over, failing := now-seen >= idleTime, false
		if key.Tuple.Protocol == unix.IPPROTO_TCP && (shown || stalled || over || wasFailing[*key]) {
			failing, err = m.refreshConntrack(key, flow, shown || wasFailing[*key])
		} else if key.Tuple.Protocol == unix.IPPROTO_UDP && seen > refreshedUpTo && (seen <= idleSince || over) {
			err = m.refreshStream(key, flow)
		}
		if over && !failing && m.isIdle(flow.replyKey(), now-idleTime) {
			return cmp.Or(ignoreEnded(err), ignoreEnded(m.programs.Flows.Delete(key)))
		}
		m.flows++
		return ignoreEnded(err)
	})
	if err != nil {
		return fmt.Errorf("refreshing the flows' conntrack entries: %w", err)
	}
	return nil
}

func (m *flowManager) isIdle(key bpfFlowKey, since time.Duration) bool {
	var flow bpfFlow
	return m.programs.Flows.Lookup(&key, &flow) != nil || time.Duration(flow.Seen) <= since
}
