package podrules

import (
	"context"
	"net/netip"

	"golang.org/x/sys/unix"

	"twill/internal/cnistate"
	"twill/internal/linux/conntrack"
	"twill/subnet"
)

// staleFlows matches the UDP flows that a change of host ports leaves going the
// wrong way. A client that keeps sending keeps its flow's translation for ever.
type staleFlows struct {
	// current leads from each new host port to its pod.
	current map[netip.AddrPort]netip.AddrPort
	// ended holds each host port's number that no longer leads to a pod.
	ended map[endedPort]bool
	local map[netip.Addr]bool
}

type endedPort struct {
	host uint16
	pod  netip.AddrPort
}

// maxNarrowDumps is the number of ports past which one dump of all UDP flows is
// quicker than one for each port, since every dump walks the whole table.
const maxNarrowDumps = 6

// Moved holds the entries whose rules have just been written, oldest first, and those that have ended.
type Moved struct{ current, ended []cnistate.RuleEntry }

// DeleteStaleFlows deletes the conntrack entries that bypass the current UDP ports,
// or still lead to the ended ones. It takes as long as the conntrack table is large.
func (m Moved) DeleteStaleFlows() error {
	stale := staleFlows{current: map[netip.AddrPort]netip.AddrPort{}, ended: map[endedPort]bool{}, local: map[netip.Addr]bool{}}
	filters := map[conntrack.Filter]bool{}
	eachUDP := func(entries []cnistate.RuleEntry, note func(cnistate.HostPort)) {
		for _, entry := range entries {
			for _, port := range entry.Ports {
				if port.Protocol == unix.IPPROTO_UDP {
					family := [...]uint8{unix.AF_INET, unix.AF_INET6}[subnet.FamilyOf(port.Pod.Addr())]
					filters[conntrack.Filter{Family: family, Protocol: unix.IPPROTO_UDP, DestPort: port.Host.Port()}] = true
					note(port)
				}
			}
		}
	}
	eachUDP(m.current, func(p cnistate.HostPort) { stale.current[p.Host] = p.Pod })
	eachUDP(m.ended, func(p cnistate.HostPort) { stale.ended[endedPort{p.Host.Port(), p.Pod}] = true })
	if len(filters) == 0 {
		return nil
	}
	if len(filters) > maxNarrowDumps {
		filters = map[conntrack.Filter]bool{{Protocol: unix.IPPROTO_UDP}: true}
	}
	addresses, err := nodeAddresses()
	if err != nil {
		return err
	}
	for _, address := range addresses {
		stale.local[address] = true
	}
	for filter := range filters {
		// The kernel may lack conntrack's netlink. A stale flow is not worth failing a pod for.
		_ = conntrack.DeleteFunc(context.Background(), filter, stale.matches)
	}
	return nil
}

func (s staleFlows) matches(flow conntrack.Entry) bool {
	asked, reached := flow.Original.Dest, flow.Reply.Source
	if asked != reached && s.ended[endedPort{asked.Port(), reached}] {
		return true
	}
	pod, mapped := s.current[asked]
	if !mapped && (s.local[asked.Addr()] || asked.Addr().IsLoopback()) {
		anywhere := netip.PrefixFrom(asked.Addr(), 0).Masked().Addr()
		pod, mapped = s.current[netip.AddrPortFrom(anywhere, asked.Port())]
	}
	return mapped && pod != reached
}
