// Package masquerade gives traffic that leaves the pod network the node's address.
//
// Its rules are in the agent's nftables table, unless iptables' POSTROUTING has a
// rule that may exempt traffic. Such a rule works only on the rules behind it, and
// may match on anything, so twill's then go there too.
package masquerade

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"twill/internal/instance"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/conntrack"
	"twill/internal/linux/xtables"
	"twill/internal/model"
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
	m.plan.inNftables, err = inheritedFamilies(env.Nftables, firewall.ID())
	return true, err
}

// Sync implements subsystem.Subsystem.
func (m *Masquerade) Sync(pass *model.Pass) error {
	if pass.Replanned {
		m.plan = plan{inNftables: m.plan.inNftables, randomPorts: !m.keepPorts, node: pass.Node, exempt: pass.Config.NoMasquerade}
		for _, family := range pass.Node.Families() {
			m.plan.families[family] = m.enabled && pass.Config.Masquerade[family]
		}
		m.table.Changed()
	}
	found := m.iptables.sync(pass, m.plan, m.table.InForce())
	// Until iptables has been read, the table keeps what the last run had.
	if !found.known && m.enabled {
		return subsystem.HoldPods(fmt.Errorf("%w for iptables' nat table", journal.ErrWaiting))
	}
	if inNftables := [2]bool{!found.masquerades[0], !found.masquerades[1]}; inNftables != m.plan.inNftables {
		m.plan.inNftables = inNftables
		m.table.Changed()
	}
	if gaps := m.table.Gaps() + found.gaps; gaps != m.gaps && m.enabled && m.table.InForce() {
		m.gaps = gaps
		m.reset.Submit(m.plan.resetUntranslated)
	}
	m.journal.Report("connections", m.reset.Err())
	return nil
}

// InForce implements takeover.Masquerading.
func (m *Masquerade) InForce() (families [2]bool, done bool) {
	return m.plan.families, m.table.InForce() && m.iptables.settled
}

// Remove implements subsystem.Subsystem. The rest goes with the agent's table.
func (*Masquerade) Remove(_ context.Context, removal *subsystem.Removal) error {
	removal.Last(func() error {
		return xtables.EachProgram(removal.Nftables, "nat", "POSTROUTING", func(program *xtables.Program) error {
			found, err := readNAT(program, instance.Name(ownChain))
			remove := found.removeOwn
			if removal.ToFlannel && len(found.flannels) > 0 {
				remove = found.handBack
			}
			if found.hasOwn {
				removal.Do(fmt.Sprintf("%s chain -t nat %s", program, found.name), remove)
			}
			return err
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
