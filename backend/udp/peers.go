package udp

import (
	"net/netip"
	"sync"

	"github.com/gaissmai/bart"

	"twill/subnet"
)

// peerTable says where to send the packets for each pod subnet.
type peerTable struct {
	mu      sync.RWMutex
	remotes bart.Table[netip.AddrPort]
}

// remoteFor returns the peer that holds an IP packet's destination.
func (t *peerTable) remoteFor(packet []byte) (netip.AddrPort, bool) {
	var destination netip.Addr
	switch {
	case len(packet) >= subnet.IPv4.HeaderLen() && packet[0]>>4 == 4:
		destination = netip.AddrFrom4([4]byte(packet[16:]))
	case len(packet) >= subnet.IPv6.HeaderLen() && packet[0]>>4 == 6:
		destination = netip.AddrFrom16([16]byte(packet[24:]))
	default:
		return netip.AddrPort{}, false
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.remotes.Lookup(destination)
}
