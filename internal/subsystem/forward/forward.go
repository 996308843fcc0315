// Package forward lets pod traffic through iptables' FORWARD chain, wherever the
// host has one. An accept in twill's own table cannot overrule a drop there.
package forward

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// ownComment marks twill's rules.
const ownComment = "twill pod traffic"

func isOwn(rule xtables.Rule) bool { return rule.Comment() == ownComment }

type forward struct {
	subsystem.Base
	enabled bool
	chains  []*chain
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &forward{} }

func (*forward) Name() string { return "FORWARD" }

func (f *forward) Flags(flags *pflag.FlagSet) {
	flags.BoolVar(&f.enabled, "iptables-forward-rules", true, "open iptables' FORWARD chain for pod traffic")
}

// Start is always on. Without the flag it still removes Flannel's rules, and
// rules that it cannot remove do not make the node unready.
func (f *forward) Start(env subsystem.Env) (bool, error) {
	for _, flavor := range xtables.Flavors {
		f.chains = append(f.chains, newChain(flavor, env))
	}
	return true, nil
}

func (f *forward) Sync(pass *model.Pass) (err error) {
	var networks subnet.Networks
	if f.enabled {
		networks = pass.Node.Networks
	}
	for _, c := range f.chains {
		c.sync(networks, pass)
		err = cmp.Or(err, c.result())
	}
	return err
}

// Remove waits for the end of an uninstall, while pods may still need the rules.
func (*forward) Remove(_ context.Context, removal *subsystem.Removal) error {
	removal.Last(func() error {
		return xtables.EachProgram(removal.Nftables, "filter", "FORWARD", func(program *xtables.Program) error {
			found, err := program.Read("filter", "FORWARD")
			for _, rule := range found.Rules {
				if isOwn(rule) {
					removal.Do(fmt.Sprintf("%s rule -t filter -A FORWARD %s", program, rule), func() error { return program.Delete("filter", "FORWARD", rule...) })
				}
			}
			return err
		})
	})
	return nil
}

// opened says in which families the host has twill's rules.
func opened(conn *nft.Conn) ([2]bool, error) {
	return xtables.Families(conn, "filter", "FORWARD", isOwn)
}
