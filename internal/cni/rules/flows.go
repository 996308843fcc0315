package rules

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cni/sandbox"
	"twill/internal/linux/kernel"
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

// forgetStaleFlows deletes the connection tracking entries that bypass the UDP
// ports of current entries, oldest first, or still lead to those of ended ones.
func forgetStaleFlows(current, ended []Entry) error {
	stale := staleFlows{current: map[netip.AddrPort]netip.AddrPort{}, ended: map[endedPort]bool{}, local: map[netip.Addr]bool{}}
	var affected [2]bool
	eachUDP := func(entries []Entry, note func(Port)) {
		for _, entry := range entries {
			for _, port := range entry.Ports {
				if port.Protocol == unix.IPPROTO_UDP {
					affected[subnet.FamilyOf(port.Pod.Addr())] = true
					note(port)
				}
			}
		}
	}
	eachUDP(current, func(p Port) { stale.current[p.Host] = p.Pod })
	eachUDP(ended, func(p Port) { stale.ended[endedPort{p.Host.Port(), p.Pod}] = true })
	if affected == [2]bool{} {
		return nil
	}

	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE, unix.NETLINK_NETFILTER)
	if err != nil {
		return fmt.Errorf("open netlink: %w", err)
	}
	defer handle.Close()
	addresses, err := sandbox.Addresses(handle, nil)
	if err != nil {
		return err
	}
	for _, address := range addresses {
		stale.local[address.Addr()] = true
	}
	for family, code := range [...]netlink.InetFamily{subnet.IPv4: unix.AF_INET, subnet.IPv6: unix.AF_INET6} {
		if !affected[family] {
			continue
		}
		// A flow that ends by itself meanwhile is an error too, and the library does
		// not tell it from others. A pod's traffic is not worth holding up for either.
		_, _ = handle.ConntrackDeleteFilters(netlink.ConntrackTable, code, stale)
	}
	return nil
}

// MatchConntrackFlow implements netlink.CustomConntrackFilter.
func (s staleFlows) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	if flow.Forward.Protocol != unix.IPPROTO_UDP {
		return false
	}
	asked := netip.AddrPortFrom(kernel.Addr(flow.Forward.DstIP), flow.Forward.DstPort)
	reached := netip.AddrPortFrom(kernel.Addr(flow.Reverse.SrcIP), flow.Reverse.SrcPort)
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
