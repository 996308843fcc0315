// Package masquerade gives traffic that leaves the pod network the node's
// address, and removes the rules with which Flannel did that.
package masquerade

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"twill/internal/flannel"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/conntrack"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/internal/subsystem/firewall"
)

const (
	exemptionsSubject = "masquerading"
	// While exemptions are reported, they are looked for again this often.
	exemptionsInterval = 30 * time.Second
)

// Masquerade is the subsystem.
type Masquerade struct {
	subsystem.Base
	enabled, keepPorts bool
	table              *firewall.Table
	conn               *nft.Conn
	journal            *journal.Journal

	plan plan

	takeover *job.Job
	// tookOverAt is when that job was last submitted.
	tookOverAt time.Time

	reset *job.Job
	// gaps is how many of the table's have been followed by a reset.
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

// Start implements subsystem.Subsystem. It is always on, since Flannel's rules go either way.
func (m *Masquerade) Start(env subsystem.Env) (bool, error) {
	m.conn, m.journal, m.takeover, m.reset = env.Nftables, env.Journal, env.Jobs.New(), env.Jobs.New()
	m.takeover.Backoff = xtables.RetryPace
	m.table.Include(func(b firewall.Builder) { m.plan.describe(b) })
	return true, nil
}

// Sync implements subsystem.Subsystem.
func (m *Masquerade) Sync(pass *model.Pass) error {
	if pass.Replanned {
		m.plan = plan{randomPorts: !m.keepPorts, node: pass.Node, exempt: pass.Config.NoMasquerade}
		for _, family := range pass.Node.Families() {
			m.plan.families[family] = m.enabled && pass.Config.Masquerade[family]
		}
		m.table.Changed()
	}
	if !m.table.InForce() {
		return nil
	}
	if p := m.plan; m.tookOverAt.IsZero() || pass.Tick && time.Since(m.tookOverAt) > exemptionsInterval && m.journal.Has(exemptionsSubject) {
		m.tookOverAt = time.Now()
		source := pass.Config.Source
		m.takeover.Submit(func(context.Context) error { return m.takeOver(p, source) })
	}
	if m.gaps != m.table.Gaps() && m.enabled {
		m.gaps = m.table.Gaps()
		m.reset.Submit(m.plan.resetUntranslated)
	}
	m.journal.Report("Flannel's firewall rules", m.takeover.Err())
	m.journal.Report("connections", m.reset.Err())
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

func (m *Masquerade) takeOver(p plan, configSource string) error {
	var ignored []string
	err := xtables.EachProgram(m.conn, "nat", "POSTROUTING", func(program *xtables.Program) error {
		if p.families[program.Family] {
			exemptions, err := findExemptions(program.Flavor, program.Reader("nat"), p.node.Networks, p.exempt)
			if err != nil {
				return err
			}
			for _, exemption := range exemptions {
				ignored = append(ignored, exemption.String())
			}
		}
		return flannel.Masquerade.Remove(program)
	})
	if len(ignored) > 0 {
		const shown = 3
		if len(ignored) > shown {
			ignored = append(ignored[:shown], fmt.Sprintf("%d more", len(ignored)-shown))
		}
		m.journal.Report(exemptionsSubject, fmt.Errorf("rules in iptables do not exempt traffic from twill's masquerading (%s); list their destinations under NoMasquerade in %s, or pass --ip-masq=false to leave masquerading to them",
			strings.Join(ignored, "; "), configSource))
	} else if err == nil {
		m.journal.Report(exemptionsSubject, nil)
	}
	if err = errors.Join(err, flannel.RemoveTables(m.conn)); err != nil {
		return fmt.Errorf("cannot remove them: %w", err)
	}
	return nil
}
