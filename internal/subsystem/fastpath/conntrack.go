package fastpath

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/linux/conntrack"
	"twill/internal/linux/sysctl"
)

// udpStreamAge is how long a UDP flow must last for conntrack to give it the longer timeout.
const udpStreamAge = 2 * time.Second

// relaxed has conntrack accept a connection's packets wherever they lie in the sequence,
// and forget the acknowledgement that it awaits, and the last that it saw.
var relaxed = conntrack.Update{
	TCPFlags: conntrack.TCPLiberal, TCPFlagsMask: conntrack.TCPLiberal | conntrack.TCPUnacknowledged | conntrack.TCPMaxAckSet,
}

// isEstablished reports whether a connection is open, and conntrack has nothing
// to do to its packets but translate their addresses and ports.
func isEstablished(e conntrack.Entry) bool {
	if e.HasHelper || e.Status&(conntrack.SeenReply|conntrack.SeqAdjust|conntrack.Offloaded) != conntrack.SeenReply {
		return false
	}
	return e.Original.Protocol != unix.IPPROTO_TCP || e.TCPState == conntrack.TCPEstablished && e.Status&conntrack.Assured != 0
}

// translates reports whether it is conntrack that turns one tuple into the
// other. IPVS, for one, translates by a table of its own.
func translates(e conntrack.Entry, from, to conntrack.Tuple) bool {
	if from != to && e.Status&(conntrack.SourceNAT|conntrack.DestNAT) == 0 {
		return false
	}
	return from == e.Original && to == e.Reply.Reversed() || from == e.Reply && to == e.Original.Reversed()
}

// settings are those of conntrack's that bear on the fast path.
type settings struct {
	// These are the timeouts of an established TCP connection: in good health, and with data unanswered.
	healthy, failing time.Duration
	// closing is that of one which an end has closed.
	closing time.Duration
	// stream is that of a UDP flow that has lasted for udpStreamAge.
	stream time.Duration
	// shortest is the least that a busy connection's entry can have left after a packet.
	shortest time.Duration
	// announces says that deleting an entry causes an event.
	announces bool
}

func readSettings() (settings, error) {
	var failure error
	timeout := func(name string) time.Duration {
		seconds, err := readSetting(name)
		failure = cmp.Or(failure, err)
		return time.Duration(seconds) * time.Second
	}
	s := settings{
		healthy: timeout("tcp_timeout_established"), closing: timeout("tcp_timeout_close_wait"), stream: timeout("udp_timeout_stream"),
		failing: min(timeout("tcp_timeout_unacknowledged"), timeout("tcp_timeout_max_retrans")),
	}
	s.shortest = min(s.healthy, s.failing, s.stream)
	if first := timeout("udp_timeout"); first <= 2*udpStreamAge {
		s.shortest = min(s.shortest, first)
	}
	events, _ := readSetting("events") // A kernel may be built without them.
	s.announces = events != 0
	return s, failure
}

func readSetting(name string) (int, error) {
	text, err := sysctl.Proc.Read("net/netfilter/nf_conntrack_" + name)
	if err != nil {
		return 0, fmt.Errorf("reading conntrack's settings: %w; load the module nf_conntrack", err)
	}
	value, err := strconv.Atoi(text)
	if err != nil {
		return 0, fmt.Errorf("reading nf_conntrack_%s: %w", name, err)
	}
	return value, nil
}
