package podrules

import "twill/internal/linux/nft"

// MasqueradeInterest selects the changes after which Masquerades may answer otherwise.
var MasqueradeInterest = nft.Interest{Table: Tables[0], Chains: []string{invalidGuard}}

// Masquerades reports whether the tables hold some pod's ipMasq.
func Masquerades(conn *nft.Conn) (bool, error) {
	sets, err := conn.SetsUsedBy(Tables[0], invalidGuard)
	return len(sets) > 0, err
}
