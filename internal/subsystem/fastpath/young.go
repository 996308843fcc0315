package fastpath

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/linux/conntrack"
	"twill/internal/linux/kernel"
	"twill/internal/linux/tc"
	"twill/subnet"
)

const (
	// youth is how long the programs carry a connection that the agent has not admitted.
	youth = 250 * time.Millisecond
	// clockStep is more than the programs' clock moves at a time.
	clockStep = 20 * time.Millisecond
)

// settleYoung tells conntrack what it has missed of the connections that opened
// before a time and are still open. Their slots are then free.
func (m *flowManager) settleYoung(before time.Duration) error {
	since := timeIn(m.programs.SettledBefore)
	if before <= since || timeIn(m.programs.LastOpened) < since {
		return nil
	}
	// A slot is read once for each direction, and the second finds the first here.
	waiting := map[uint64]bpfYoung{}
	const stateMask = uint64(bpfYoungStateYOUNG_STATE_MASK)
	err := each(m.programs.Youngs, func(_ *uint32, young *bpfYoung) error {
		opened := time.Duration(young.Opened)
		if bpfYoungState(young.Tag&stateMask) < bpfYoungStateYOUNG_OPEN || opened < since || opened >= before {
			return nil
		}
		peer, found := waiting[young.Peer&^stateMask]
		if !found {
			waiting[young.Tag&^stateMask] = *young
			return nil
		}
		return ignoreEnded(m.settle(young, &peer))
	})
	if err != nil {
		return fmt.Errorf("updating the conntrack entries of new connections: %w", err)
	}
	setTime(m.programs.SettledBefore, before)
	return nil
}

func (m *flowManager) settle(young, peer *bpfYoung) error {
	untouched := func(y *bpfYoung) bool { return y.End == y.ShownEnd && y.Ack == y.ShownAck }
	if untouched(young) && untouched(peer) && bpfYoungState(young.Tag)&bpfYoungStateYOUNG_STATE_MASK == bpfYoungStateYOUNG_OPEN {
		return nil
	}
	e, err := m.conntrack.Get(young.Key.Tuple.decode())
	if err != nil || e.TCPState < conntrack.TCPEstablished || e.TCPState > conntrack.TCPLastAck {
		return err
	}
	update := relaxed
	switch {
	case young.HidFin || peer.HidFin:
		update.TCPFlags, update.TCPFlagsMask = update.TCPFlags|conntrack.TCPCloseInit, update.TCPFlagsMask|conntrack.TCPCloseInit
		update.TCPState, update.Timeout = conntrack.TCPCloseWait, m.settings.closing
		if young.Finished && peer.Finished {
			update.TCPState = conntrack.TCPTimeWait
		}
	case e.TCPState != conntrack.TCPEstablished:
	default:
		// An acknowledgement may only be late. If none comes, the retransmissions have the flow admitted.
		return m.relax(e)
	}
	return m.conntrack.Update(e.Original, update)
}

// adopt readies for replacing the programs of an earlier agent, if it has left any.
func adopt(ctx context.Context, attacher *tc.Attacher, l layout, leaseEnd time.Time) error {
	devices, err := attacher.Read(kernel.LinkChanges{Indexes: slices.DeleteFunc(l.underlays[:], func(index int) bool { return index == 0 })})
	if err != nil || !slices.ContainsFunc(slices.Collect(maps.Values(devices)), attacher.Attached) {
		return err
	}
	return releaseConnections(ctx, l.networks[:], leaseEnd)
}

// releaseConnections readies for the end of an earlier agent's programs. If it was killed they
// may know of data that conntrack has missed, and would take that knowledge with them.
// It changes no timeout, since it cannot tell an idle connection from a dead one.
func releaseConnections(ctx context.Context, networks subnet.Networks, leaseEnd time.Time) error {
	// Until their lease ends, they take on more connections.
	select {
	case <-time.After(time.Until(leaseEnd)):
	case <-ctx.Done():
		return ctx.Err()
	}
	table, err := conntrack.Open()
	if err != nil {
		return err
	}
	defer table.Close()
	return table.Each(ctx, conntrack.Filter{Protocol: unix.IPPROTO_TCP, With: conntrack.Assured}, func(e conntrack.Entry) error {
		if !involvesPod(e, networks) || e.TCPState > conntrack.TCPLastAck || e.TCPFlags[0]&e.TCPFlags[1]&conntrack.TCPLiberal != 0 {
			return nil
		}
		return ignoreEnded(table.Update(e.Original, conntrack.Update{TCPFlags: conntrack.TCPLiberal, TCPFlagsMask: conntrack.TCPLiberal}))
	})
}
