// Package flannel is what twill knows of the rules that Flannel writes: enough
// to remove them at a takeover, and to see that they are back before twill's go.
package flannel

import (
	"errors"

	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
)

// tables hold Flannel's rules under EnableNFTables, by family.
var tables = [2]nft.ID{{Family: nft.IP, Name: "flannel-ipv4"}, {Family: nft.IP6, Name: "flannel-ipv6"}}

// RemoveTables removes Flannel's nftables tables.
func RemoveTables(conn *nft.Conn) error {
	return errors.Join(conn.Delete(tables[0]), conn.Delete(tables[1]))
}

// Rules are Flannel's in one built-in chain of iptables, and its own chain behind that.
type Rules struct{ table, builtin, comment, chain string }

// Flannel's rules in iptables.
var (
	Forward    = Rules{"filter", "FORWARD", "flanneld forward", "FLANNEL-FWD"}
	Masquerade = Rules{"nat", "POSTROUTING", "flanneld masq", "FLANNEL-POSTRTG"}
)

// Has reports whether a rule is one of these.
func (r Rules) Has(rule xtables.Rule) bool {
	return rule.Comment() == r.comment || rule.Target() == r.chain
}

// Remove takes the rules out of one flavour of iptables.
func (r Rules) Remove(program *xtables.Program) error {
	builtin, err := program.Read(r.table, r.builtin)
	if err != nil {
		return err
	}
	for _, rule := range builtin.Rules {
		if r.Has(rule) {
			if err := program.Delete(r.table, r.builtin, rule...); err != nil {
				return err
			}
		}
	}
	return program.ClearAndDeleteChain(r.table, r.chain)
}

func (r Rules) families(conn *nft.Conn) ([2]bool, error) {
	return xtables.Families(conn, r.table, r.builtin, r.Has)
}
