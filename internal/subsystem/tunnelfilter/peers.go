package tunnelfilter

import (
	"iter"
	"maps"
	"net/netip"

	"twill/internal/model"
	"twill/subnet"
)

// peerAddresses follows the addresses that peers may send tunnel packets from:
// those that they publish, and their Nodes'. With Config.TunnelSources, they
// are all that the tunnel's filter lets in. The zero value is ready for use.
type peerAddresses struct {
	// holders counts the peers that have each address: several may share a NAT.
	holders map[netip.Addr]int
}

// update takes in a pass, and returns the addresses that came and went with
// it. It must see every pass, and costs as much as the pass has changes.
func (p *peerAddresses) update(pass *model.Pass) (added, removed []netip.Addr) {
	if !pass.Replanned && len(pass.Changed) == 0 {
		return nil, nil
	}
	change := map[netip.Addr]int{}
	count := func(peer *model.Peer, each int) {
		if peer == nil {
			return
		}
		for addr := range addressesOf(peer.Lease) {
			// A Node may list its address on the pod bridge, which any pod can borrow.
			if addr.IsValid() && !peer.Lease.Endpoints[subnet.FamilyOf(addr)].Subnet.Contains(addr) {
				change[addr] += each
			}
		}
	}
	if pass.Replanned {
		for addr, holders := range p.holders {
			change[addr] = -holders
		}
		for _, peer := range pass.Peers {
			count(peer, +1)
		}
	} else {
		for _, peer := range pass.Changed {
			count(peer.Old, -1)
			count(peer.New, +1)
		}
	}
	return p.apply(change)
}

func (p *peerAddresses) apply(change map[netip.Addr]int) (added, removed []netip.Addr) {
	if p.holders == nil {
		p.holders = make(map[netip.Addr]int, len(change))
	}
	for addr, difference := range change {
		before := p.holders[addr]
		switch p.holders[addr] += difference; {
		case p.holders[addr] > 0 && before == 0:
			added = append(added, addr)
		case p.holders[addr] == 0:
			if delete(p.holders, addr); before > 0 {
				removed = append(removed, addr)
			}
		}
	}
	return added, removed
}

// all yields every address once.
func (p *peerAddresses) all() iter.Seq[netip.Addr] { return maps.Keys(p.holders) }

func addressesOf(lease *subnet.Lease) iter.Seq[netip.Addr] {
	return func(yield func(netip.Addr) bool) {
		for _, endpoint := range lease.Endpoints {
			if !yield(endpoint.PublicIP) {
				return
			}
		}
		for _, addr := range lease.Addresses {
			if !yield(addr) {
				return
			}
		}
	}
}
