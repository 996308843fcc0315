package flannel

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"

	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/subnet"
)

// HasTakenOver returns nil if Flannel has rules in place of twill's, and otherwise
// says which it lacks. Opened says in which families twill has rules in FORWARD.
func HasTakenOver(conn *nft.Conn, env subnet.Env, opened [2]bool) error {
	masquerades, masqueradeErr := xtables.Families(conn, "nat", "POSTROUTING", func(rule xtables.Rule) bool {
		return rule.Target() != "RETURN" && IsMasquerade(rule, env.Networks)
	})
	forwards, forwardErr := xtables.Families(conn, "filter", "FORWARD", func(rule xtables.Rule) bool { return Is(rule, env.Networks) })
	if err := errors.Join(masqueradeErr, forwardErr); err != nil {
		return err
	}
	for _, family := range subnet.Families {
		if !env.Gateways[family].IsValid() {
			continue
		}
		inNFTables, err := usesNFTables(conn, family, env.Masquerade)
		switch {
		case err != nil:
			return err
		case inNFTables:
		case env.Masquerade && !masquerades[family]:
			return fmt.Errorf("no rule of Flannel's masquerades %s", family)
		case opened[family] && !forwards[family]:
			return fmt.Errorf("no rule of Flannel's lets %s through FORWARD", family)
		}
	}
	return nil
}

// usesNFTables reports whether Flannel's table is there, with its chain
// for masquerading if it is to have one. Flannel fills a chain as it makes it.
func usesNFTables(conn *nft.Conn, family subnet.Family, masquerades bool) (found bool, err error) {
	table := tables[family]
	if !masquerades {
		return conn.Exists(table)
	}
	err = conn.Do(func(c *nftables.Conn) error {
		chains, err := c.ListChains()
		found = slices.ContainsFunc(chains, func(chain *nftables.Chain) bool { return chain.Table.Name == table.Name && chain.Name == "postrtg" })
		return err
	})
	return found, err
}
