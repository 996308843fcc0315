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

// nextRun returns how many of the first packets can be sent as one, and where
// to: nowhere if no peer holds their destination. They go to the same peer, and
// have the same size but for a shorter last one.
func (t *peerTable) nextRun(packets [][]byte) (length int, remote netip.AddrPort) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	remote, _ = t.remotes.Lookup(destination(packets[0]))
	size := len(packets[0])
	for length = 1; length < len(packets) && len(packets[length-1]) == size; length++ {
		if next, _ := t.remotes.Lookup(destination(packets[length])); next != remote || len(packets[length]) > size {
			break
		}
	}
	return length, remote
}

// destination returns an IP packet's, or else the zero Addr.
func destination(packet []byte) netip.Addr {
	switch {
	case len(packet) >= subnet.IPv4.HeaderLen() && packet[0]>>4 == 4:
		return netip.AddrFrom4([4]byte(packet[16:]))
	case len(packet) >= subnet.IPv6.HeaderLen() && packet[0]>>4 == 6:
		return netip.AddrFrom16([16]byte(packet[24:]))
	}
	return netip.Addr{}
}
