package tunnelfilter

import (
	"cmp"
	"net/netip"
	"slices"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

// Drops is what the filter has counted. The counts outlast a restart of
// the agent, but not the loss of its table.
type Drops struct {
	// Strangers came from outside the cluster. Audited ones were let in.
	Strangers nft.Tally `json:"strangers"`
	Audited   nft.Tally `json:"audited"`
	// Pods were sent by pods to a node's tunnel.
	Pods nft.Tally `json:"pods"`
	// Senders are the latest strangers, the busiest first.
	Senders []Sender `json:"senders,omitempty"`
}

// A Sender is a host outside the cluster that sent into the tunnel.
type Sender struct {
	Addr netip.Addr `json:"addr"`
	nft.Tally
}

// ReadDrops reads the kernel's counts. It needs no running agent.
func ReadDrops(conn *nft.Conn) (Drops, error) {
	counters, err := conn.Counters(firewall.ID())
	if err != nil {
		return Drops{}, err
	}
	drops := Drops{Strangers: counters[strangersDropped], Audited: counters[strangersAudited], Pods: counters[podsDropped]}
	for _, family := range subnet.Families {
		strangers, err := conn.Elements(firewall.ID(), firewall.Named(strangersSet, family))
		if err != nil {
			return Drops{}, err
		}
		for element, tally := range strangers {
			drops.Senders = append(drops.Senders, Sender{element.Addr(), tally})
		}
	}
	slices.SortFunc(drops.Senders, func(a, b Sender) int { return cmp.Or(cmp.Compare(b.Packets, a.Packets), a.Addr.Compare(b.Addr)) })
	return drops, nil
}
