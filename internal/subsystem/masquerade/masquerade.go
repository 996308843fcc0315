// Package masquerade gives traffic that leaves the pod network the node's address.
//
// Its rules are in the agent's nftables table, unless iptables' POSTROUTING has a
// rule that may exempt traffic. Such a rule works only on the rules behind it, and
// may match on anything, so twill's then go there too.
package masquerade

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/spf13/pflag"

	"twill/internal/flannel"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/conntrack"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/podrules"
	"twill/internal/subsystem"
	"twill/internal/subsystem/firewall"
)

// Masquerade is the subsystem.
type Masquerade struct {
	subsystem.Base
	enabled, keepPorts bool
	table              *firewall.Table
	journal            *journal.Journal

	plan     plan
	iptables *iptables

	conn *nft.Conn
	// pluginChanged says that the plugin may have begun to masquerade.
	pluginChanged atomic.Bool

	reset *job.Job
	// gaps is how many have been followed by a reset.
	gaps int
}

// New returns the subsystem, whose rules go in table.
func New(table *firewall.Table) *Masquerade { return &Masquerade{table: table} }

// Name implements subsystem.Subsystem.
func (*Masquerade) Name() string { return "masquerade" }

// Enabled reports whether --ip-masq was given.
func (m *Masquerade) Enabled() bool { return m.enabled }

// Flags implements subsystem.Subsystem.
func (m *Masquerade) Flags(flags *pflag.FlagSet) {
	flags.BoolVar(&m.enabled, "ip-masq", false, "masquerade traffic that leaves the pod network")
	flags.BoolVar(&m.keepPorts, "ip-masq-fully-random-disable", false, "keep source ports where possible when masquerading")
}

// Start implements subsystem.Subsystem. It is always on, to remove an earlier run's rules.
func (m *Masquerade) Start(env subsystem.Env) (on bool, err error) {
	m.journal, m.iptables, m.reset = env.Journal, newIptables(env), env.Jobs.New()
	m.table.Include(func(b firewall.Builder) { m.plan.describe(b) })
	m.conn = env.Nftables
	m.pluginChanged.Store(true)
	m.conn.Subscribe(podrules.MasqueradeInterest, func(nft.Change) { m.pluginChanged.Store(true) })
	m.plan, err = inherited(m.conn)
	return true, err
}

// Sync implements subsystem.Subsystem.
func (m *Masquerade) Sync(pass *model.Pass) error {
	replanned := m.pluginBegan() || pass.Replanned
	if replanned {
		m.plan.families, m.plan.randomPorts, m.plan.node, m.plan.exempt = [2]bool{}, !m.keepPorts, pass.Node, pass.Config.NoMasquerade
		for _, family := range pass.Node.Families() {
			m.plan.families[family] = m.enabled && pass.Config.Masquerade[family]
		}
		m.table.Changed()
	}
	found := m.iptables.sync(pass, m.plan, replanned, m.table.InForce())
	// Until iptables has been read, the table keeps what the last run had.
	if !found.known && (m.enabled || m.plan.byPlugin) {
		return subsystem.HoldPods(fmt.Errorf("%w for iptables' nat table", journal.ErrWaiting))
	}
	if inNftables := [2]bool{!found.masquerades[0], !found.masquerades[1]}; inNftables != m.plan.inNftables || found.masquerades != m.plan.inIptables {
		m.plan.inNftables, m.plan.inIptables = inNftables, found.masquerades
		m.table.Changed()
	}
	if gaps := m.table.Gaps() + found.gaps; gaps != m.gaps && (m.enabled || found.gaps > 0) && m.table.InForce() {
		m.gaps = gaps
		m.reset.Submit(m.plan.resetUntranslated)
	}
	m.journal.Report("connections", m.reset.Err())
	return nil
}

// pluginBegan reports the first pod with ipMasq. It counts from then on, so that
// neither a firewall reload nor the last such pod's end moves any rule.
func (m *Masquerade) pluginBegan() bool {
	if m.plan.byPlugin || !m.pluginChanged.Swap(false) {
		return false
	}
	var err error
	if m.plan.byPlugin, err = podrules.Masquerades(m.conn); err != nil {
		m.pluginChanged.Store(true)
	}
	m.journal.Report("the plugin's ipMasq", err)
	return m.plan.byPlugin
}

// InForce implements takeover.Masquerading.
func (m *Masquerade) InForce() (families [2]bool, done bool) {
	return m.plan.families, m.table.InForce() && m.iptables.settled
}

// Remove implements subsystem.Subsystem. The rest goes with the agent's table.
func (*Masquerade) Remove(_ context.Context, removal *subsystem.Removal) error {
	custom, _ := flannel.LoadCustomRules(removal.StateDir, "nat", flannel.MasqueradeChain) // Without them, the chain is as after any start of Flannel's.
	removal.Files(custom.Path)
	removal.Last(func() error {
		return xtables.EachProgram(removal.Nftables, "nat", "POSTROUTING", func(program *xtables.Program) error {
			own, flannels, err := readChains(program)
			if err != nil {
				return err
			}
			if own.hasOwn() {
				removal.Do(fmt.Sprintf("%s chain -t nat %s", program, own.name), own.removeOwn)
			}
			if flannels.hasOwn() {
				removal.Do(fmt.Sprintf("%s rules -t nat %s", program, flannels.name), func() (err error) {
					if removal.ToFlannel {
						err = custom.Restore(program)
					}
					return errors.Join(err, flannels.removeOwn())
				})
			}
			return nil
		})
	})
	return nil
}

// resetUntranslated deletes the connections that pods began while the rules were
// missing. NAT is chosen once for each, so a UDP flow or a ping that left
// without masquerading would go unanswered for as long as it kept trying.
func (p plan) resetUntranslated(ctx context.Context) error {
	err := conntrack.DeleteFunc(ctx, conntrack.Filter{Without: conntrack.SeenReply | conntrack.SourceNAT}, func(e conntrack.Entry) bool {
		return p.isEgress(e.Original.Source.Addr(), e.Reply.Source.Addr())
	})
	if err != nil {
		return fmt.Errorf("cannot reset those that began without masquerading: %w", err)
	}
	return nil
}
