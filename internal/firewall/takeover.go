package firewall

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
)

// flannelTables hold Flannel's rules under EnableNFTables.
var flannelTables = []nft.ID{{Family: nft.IP, Name: "flannel-ipv4"}, {Family: nft.IP6, Name: "flannel-ipv6"}}

// takeover removes Flannel's masquerading and its tables, once. Its rules in
// FORWARD go when an opening takes their place.
type takeover struct {
	task task
	// lookedAt is when the last run began.
	lookedAt time.Time
}

const (
	exemptionsSubject = "masquerading"
	// While exemptions are reported, they are looked for again this often.
	exemptionsInterval = 30 * time.Second
)

func (t *takeover) sync(f *Firewall, pass *model.Pass) {
	if t.lookedAt.IsZero() || pass.Tick && time.Since(t.lookedAt) > exemptionsInterval && f.journal.Has(exemptionsSubject) {
		t.task.due = true
	}
	if t.task.ready() {
		t.lookedAt = time.Now()
		p := plan{Options: f.options, config: pass.Config, node: pass.Node}
		t.task.start(f.tasks, func() error { return takeOver(f, p) })
	}
	f.journal.Report("Flannel's firewall rules", t.task.err)
}

func takeOver(f *Firewall, p plan) error {
	var ignored []string
	err := eachProgram(f.conn, "nat", "POSTROUTING", func(program *xtables.Program) error {
		if p.masquerades(program.Family) {
			exemptions, err := findExemptions(program.Flavor, program.Reader("nat"), p.node.Networks, p.config.NoMasquerade)
			if err != nil {
				return err
			}
			for _, exemption := range exemptions {
				ignored = append(ignored, exemption.String())
			}
		}
		return flannelMasquerade.remove(program, false, nil)
	})
	if len(ignored) > 0 {
		const shown = 3
		if len(ignored) > shown {
			ignored = append(ignored[:shown], fmt.Sprintf("%d more", len(ignored)-shown))
		}
		f.journal.Report(exemptionsSubject, fmt.Errorf("rules in iptables do not exempt traffic from twill's masquerading (%s); list their destinations under NoMasquerade in %s, or pass --ip-masq=false to leave masquerading to them",
			strings.Join(ignored, "; "), p.config.Source))
	} else if err == nil {
		f.journal.Report(exemptionsSubject, nil)
	}
	for _, table := range flannelTables {
		err = errors.Join(err, f.conn.Delete(table))
	}
	if err != nil {
		return fmt.Errorf("cannot remove them: %w", err)
	}
	return nil
}
