package flannel

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"twill/internal/linux/nft"
	"twill/subnet"
)

// tables hold Flannel's rules under EnableNFTables, by family.
var tables = [2]nft.ID{{Family: nft.IP, Name: "flannel-ipv4"}, {Family: nft.IP6, Name: "flannel-ipv6"}}

// RemoveTables removes Flannel's nftables tables, unless they serve another pod network.
func RemoveTables(conn *nft.Conn, networks subnet.Networks) error {
	for _, family := range subnet.Families {
		named, err := addressesIn(conn, family)
		if err == nil && (len(named) == 0 || slices.ContainsFunc(named, networks.Contains)) {
			err = conn.Delete(tables[family])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// addressesIn returns the first address of each range that Flannel's table names.
func addressesIn(conn *nft.Conn, family subnet.Family) (named []netip.Addr, err error) {
	table := &nftables.Table{Family: nftables.TableFamily(tables[family].Family), Name: tables[family].Name}
	err = conn.Do(func(c *nftables.Conn) error {
		for _, chain := range []string{"postrtg", "forward"} {
			rules, err := c.GetRules(table, &nftables.Chain{Name: chain})
			if err != nil {
				return err
			}
			for _, rule := range rules {
				named = append(named, compared(rule, family)...)
			}
		}
		return nil
	})
	return named, err
}

// compared returns what a rule compares addresses with. nft leaves out a prefix's last bytes if they are masked whole.
func compared(rule *nftables.Rule, family subnet.Family) (addrs []netip.Addr) {
	loaded := false
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Payload:
			loaded = e.Base == expr.PayloadBaseNetworkHeader
		case *expr.Cmp:
			whole := make([]byte, [...]int{4, 16}[family])
			copy(whole, e.Data)
			if addr, _ := netip.AddrFromSlice(whole); loaded {
				addrs, loaded = append(addrs, addr), false
			}
		}
	}
	return addrs
}
