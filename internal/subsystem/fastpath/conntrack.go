package fastpath

import (
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/linux/conntrack"
	"twill/internal/linux/sysctl"
)

const tcpWindowFlags = conntrack.TCPLiberal | conntrack.TCPUnacknowledged | conntrack.TCPMaxAckSet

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

// tcpTimeouts are conntrack's for an established connection: in good health,
// and the longer and the shorter of the two for one that seems to be failing.
type tcpTimeouts struct{ healthy, longestFailing, shortestFailing time.Duration }

func readTCPTimeouts() (tcpTimeouts, error) {
	var values [3]time.Duration
	for i, name := range [...]string{"established", "unacknowledged", "max_retrans"} {
		seconds, err := readSetting("tcp_timeout_" + name)
		if err != nil {
			return tcpTimeouts{}, err
		}
		values[i] = time.Duration(seconds) * time.Second
	}
	return tcpTimeouts{values[0], max(values[1], values[2]), min(values[1], values[2])}, nil
}

func readSetting(name string) (int, error) {
	text, err := sysctl.Proc.Read("net/netfilter/nf_conntrack_" + name)
	if err != nil {
		return 0, fmt.Errorf("reading conntrack's settings: %w; load the module nf_conntrack", err)
	}
	return strconv.Atoi(text)
}
