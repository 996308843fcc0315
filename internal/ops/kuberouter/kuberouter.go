// Package kuberouter removes the iptables rules of the policy controller inside
// k3s. When it is turned off they stay, and enforce the policies of that moment.
package kuberouter

import (
	"slices"
	"strings"

	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
)

const table = "filter"

func ownsChain(name string) bool {
	return slices.ContainsFunc([]string{"KUBE-ROUTER-", "KUBE-POD-FW-", "KUBE-NWPLCY-"}, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func ownsRule(rule xtables.Rule) bool {
	return ownsChain(rule.Target()) || strings.Contains(rule.Comment(), "explicitly ACCEPT traffic that compl")
}

// Remove removes its rules and chains in every flavour of iptables.
func Remove(conn *nft.Conn) error {
	return xtables.EachProgram(conn, table, "FORWARD", func(program *xtables.Program) error {
		for _, name := range []string{"INPUT", "FORWARD", "OUTPUT"} {
			chain, err := program.Read(table, name)
			if err != nil {
				return err
			}
			for _, rule := range chain.Rules {
				if !ownsRule(rule) {
					continue
				}
				if err := program.Delete(table, name, rule...); err != nil {
					return err
				}
			}
		}
		chains, err := program.ListChains(table)
		if err != nil {
			return err
		}
		chains = slices.DeleteFunc(chains, func(name string) bool { return !ownsChain(name) })
		// They jump to each other, so all must be empty before one can go.
		for _, step := range []func(table, chain string) error{program.ClearChain, program.DeleteChain} {
			for _, name := range chains {
				if err := step(table, name); err != nil {
					return err
				}
			}
		}
		return nil
	})
}
