// Package forward lets pod traffic through iptables' FORWARD chain, wherever the
// host has one. An accept in twill's own table cannot overrule a drop there.
package forward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"twill/internal/flannel"
	"twill/internal/instance"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// ownComment marks twill's rules.
func ownComment() string { return instance.Name("twill") + " pod traffic" }

func isOwn(rule xtables.Rule) bool { return rule.Comment() == ownComment() }

func leadsToFlannels(rule xtables.Rule) bool { return rule.Target() == flannel.ForwardChain }

// Forward is the subsystem.
type Forward struct {
	subsystem.Base
	enabled bool
	chains  []*chain
}

// New returns the subsystem.
func New() *Forward { return &Forward{} }

// Name implements subsystem.Subsystem.
func (*Forward) Name() string { return "FORWARD" }

// Flags implements subsystem.Subsystem.
func (f *Forward) Flags(flags *pflag.FlagSet) {
	flags.BoolVar(&f.enabled, "iptables-forward-rules", true, "open iptables' FORWARD chain for pod traffic")
}

// Start is always on. Without the flag it removes an earlier run's rules, but a
// failure to do so does not make the node unready.
func (f *Forward) Start(env subsystem.Env) (bool, error) {
	custom, err := flannel.LoadCustomRules(env.StateDir, "filter", flannel.ForwardChain)
	if err != nil {
		env.Log.Warn(err.Error())
	}
	for _, flavor := range xtables.Flavors {
		f.chains = append(f.chains, newChain(flavor, custom, env))
	}
	return true, nil
}

// InForce implements takeover.Forwarding.
func (f *Forward) InForce() (opens, done bool) {
	return f.enabled, !slices.ContainsFunc(f.chains, func(c *chain) bool { return !c.settled })
}

// Sync implements subsystem.Subsystem.
func (f *Forward) Sync(pass *model.Pass) (err error) {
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
func (*Forward) Remove(_ context.Context, removal *subsystem.Removal) error {
	custom, _ := flannel.LoadCustomRules(removal.StateDir, "filter", flannel.ForwardChain) // Without them, the chain is as after any start of Flannel's.
	removal.Files(custom.Path)
	removal.Last(func() error {
		return xtables.EachProgram(removal.Nftables, "filter", "FORWARD", func(program *xtables.Program) error {
			found, err := program.Read("filter", "FORWARD")
			for _, rule := range found.Rules {
				if isOwn(rule) {
					removal.Do(fmt.Sprintf("%s rule -t filter -A FORWARD %s", program, rule), func() error { return program.Delete("filter", "FORWARD", rule...) })
				}
			}
			if slices.ContainsFunc(found.Rules, func(rule xtables.Rule) bool { return isOwn(rule) && leadsToFlannels(rule) }) {
				removal.Do(fmt.Sprintf("%s rules -t filter %s", program, flannel.ForwardChain), func() error { return leaveFlannels(program, found, custom) })
			}
			return err
		})
	})
	return nil
}

// leaveFlannels removes Flannel's chain, or hands it back if another's rule in FORWARD leads to it.
func leaveFlannels(program *xtables.Program, forward xtables.Chain, custom *flannel.CustomRules) error {
	if !slices.ContainsFunc(forward.Rules, func(rule xtables.Rule) bool { return !isOwn(rule) && leadsToFlannels(rule) }) {
		return program.ClearAndDeleteChain("filter", flannel.ForwardChain)
	}
	found, err := program.Read("filter", flannel.ForwardChain)
	return errors.Join(err, custom.Restore(program), program.DeleteFunc("filter", flannel.ForwardChain, found.Rules, isOwn))
}

// opened says in which families the host has twill's rules.
func opened(conn *nft.Conn) ([2]bool, error) {
	return xtables.Families(conn, "filter", "FORWARD", isOwn)
}
