package firewall

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"

	"twill/internal/linux/nft"
	"twill/subnet"
)

// FlannelHasTakenOver returns nil if Flannel has rules in place of those that
// Remove would take away, and otherwise says which it lacks.
func FlannelHasTakenOver(conn *nft.Conn, env subnet.Env) error {
	masquerades, masqueradeErr := flannelMasquerade.families(conn)
	forwards, forwardErr := flannelForward.families(conn)
	opened, openedErr := ownForward.families(conn)
	if err := errors.Join(masqueradeErr, forwardErr, openedErr); err != nil {
		return err
	}
	for _, family := range subnet.Families {
		if !env.Gateways[family].IsValid() {
			continue
		}
		inNFTables, err := flannelUsesNFTables(conn, family, env.Masquerade)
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

// flannelUsesNFTables reports whether Flannel's table is there, with its chain
// for masquerading if it is to have one. Flannel fills a chain as it makes it.
func flannelUsesNFTables(conn *nft.Conn, family subnet.Family, masquerades bool) (found bool, err error) {
	table := flannelTables[family]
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
