package ruleset

import (
	"slices"

	"twill/internal/subsystem/policy"
)

// pieceSize is how many ports and peers are written in one step. Each takes up
// to four of nftables' rules, one for each family and view.
const pieceSize = 512

// piecesOf cuts a NetworkPolicy's rules into pieces, which can be done because they
// all accept. The API keeps a ClusterNetworkPolicy small, so that is one piece.
func piecesOf(p *policy.Policy, direction policy.Direction) (pieces [][]policy.Rule) {
	if p.Tier != policy.NetworkPolicyTier {
		return [][]policy.Rule{p.Rules[direction]}
	}
	room := 0
	add := func(rule policy.Rule) {
		if room <= 0 {
			pieces, room = append(pieces, nil), pieceSize
		}
		pieces[len(pieces)-1] = append(pieces[len(pieces)-1], rule)
		room -= max(1, len(rule.Ports)+len(rule.NamedPorts)+len(rule.Peers)+min(len(rule.Blocks.Ranges()), maxInlineRanges))
	}
	for _, rule := range p.Rules[direction] {
		if len(rule.Ports)+len(rule.NamedPorts) <= pieceSize {
			add(rule)
			continue
		}
		some := rule
		for ports := range slices.Chunk(rule.Ports, pieceSize) {
			some.Ports, some.NamedPorts = ports, nil
			add(some)
		}
		for named := range slices.Chunk(rule.NamedPorts, pieceSize) {
			some.Ports, some.NamedPorts = nil, named
			add(some)
		}
	}
	return pieces
}
