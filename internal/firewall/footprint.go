package firewall

import (
	"errors"
	"fmt"
	"slices"

	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
)

// A footprint is one program's rules in a built-in chain of iptables, and its own chain.
type footprint struct{ table, builtin, comment, chain string }

var (
	flannelForward    = footprint{"filter", "FORWARD", "flanneld forward", "FLANNEL-FWD"}
	flannelMasquerade = footprint{"nat", "POSTROUTING", "flanneld masq", "FLANNEL-POSTRTG"}
	ownForward        = footprint{"filter", "FORWARD", ownComment, ""}
)

func (f footprint) owns(rule xtables.Rule) bool {
	return rule.Comment() == f.comment || f.chain != "" && rule.Target() == f.chain
}

// remove takes the footprint out, and tells found, if given, of each thing first.
func (f footprint) remove(program *xtables.Program, dryRun bool, found func(string)) error {
	builtin, err := program.Read(f.table, f.builtin)
	if err != nil {
		return err
	}
	for _, rule := range builtin.Rules {
		if !f.owns(rule) {
			continue
		}
		if found != nil {
			found(fmt.Sprintf("%s rule -t %s -A %s %s", program, f.table, f.builtin, rule))
		}
		if dryRun {
			continue
		}
		if err := program.Delete(f.table, f.builtin, rule...); err != nil {
			return err
		}
	}
	if f.chain == "" || dryRun {
		return nil
	}
	return program.ClearAndDeleteChain(f.table, f.chain)
}

// eachProgram calls use for each flavour in which the host has a built-in chain.
func eachProgram(conn *nft.Conn, table, chain string, use func(*xtables.Program) error) error {
	var errs error
	for _, flavor := range xtables.Flavors {
		exists, err := flavor.Has(conn, table, chain)
		if exists {
			var program *xtables.Program
			if program, err = flavor.Open(); err == nil {
				err = use(program)
			}
		}
		// Without the program, Flannel and twill wrote no such rules either.
		if !errors.Is(err, xtables.ErrNoProgram) {
			errs = errors.Join(errs, err)
		}
	}
	return errs
}

// families says in which families the footprint is, in either flavour.
func (f footprint) families(conn *nft.Conn) (present [2]bool, err error) {
	err = eachProgram(conn, f.table, f.builtin, func(program *xtables.Program) error {
		builtin, err := program.Read(f.table, f.builtin)
		if err == nil && slices.ContainsFunc(builtin.Rules, f.owns) {
			present[program.Family] = true
		}
		return err
	})
	return present, err
}
