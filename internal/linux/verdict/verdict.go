// Package verdict works out, on paper, what other programs' firewall rules do
// to the first packet of a connection. It sends nothing and changes nothing.
//
// It knows addresses, ports, interfaces, marks and states. A rule that goes by
// anything else counts as not matching.
package verdict

import (
	"fmt"
	"net/netip"

	"twill/internal/linux/nft"
	"twill/subnet"
)

// A Packet starts a connection, and has no mark.
type Packet struct {
	// Point is Input, Forward or Output.
	Point        nft.Point
	Protocol     uint8
	Source, Dest netip.AddrPort
	// In and Out name interfaces, where the point has them.
	In, Out string
}

func (p Packet) family() subnet.Family { return subnet.FamilyOf(p.Source.Addr()) }

// A Refusal is the rule, or the policy, that drops or rejects a packet.
type Refusal struct {
	// Table is "inet firewalld", say, or an iptables program.
	Table string `json:"table"`
	Chain string `json:"chain"`
	// Rule is empty for the chain's policy.
	Rule string `json:"rule,omitempty"`
}

func (r Refusal) String() string {
	if r.Rule == "" {
		return fmt.Sprintf("the policy of chain %s in %s", r.Chain, r.Table)
	}
	return fmt.Sprintf("%s of chain %s in %s", r.Rule, r.Chain, r.Table)
}

// An outcome is how a chain ends for a packet. The zero value returns to the caller.
type outcome struct {
	accepted bool
	refusal  *Refusal
}

func (o outcome) final() bool { return o != outcome{} }
