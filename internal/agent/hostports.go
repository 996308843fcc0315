package agent

import (
	"context"
	"errors"
	"sync/atomic"

	"twill/backend"
	"twill/internal/cni/rules"
	"twill/internal/cnistate/statefile"
	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/ops/install"
)

// The kind and name under which the journal knows the plugin's tables.
const (
	pluginRulesKind = "host ports"
	pluginRulesName = "the plugin's nftables tables"
)

// pluginState keeps up the plugin's nftables tables, since the plugin runs only
// when a pod comes or goes.
type pluginState struct {
	conn    *nft.Conn
	journal *journal.Journal
	// suspect, if not nil, says why the tables may differ from the plugin's records.
	suspect atomic.Pointer[string]
}

func (a *Agent) hostPortStage() (stage, error) {
	conn, err := sharedNftables()
	if err != nil {
		return nil, err
	}
	s := &pluginState{conn: conn, journal: a.journal}
	s.suspect.Store(new("changed while the agent was not running"))
	for _, table := range rules.Tables {
		conn.Subscribe(nft.Interest{Table: table}, s.hear)
	}
	return s, nil
}

// hear passes over the plugin's own changes. They follow its records, and
// replaying those would take the lock that the next pod needs.
func (s *pluginState) hear(change nft.Change) {
	if !install.IsPluginName(change.Program) {
		s.suspect.Store(new(change.String()))
	}
}

// Run has nothing to watch: the firewall's stage reads nftables' events for all.
func (*pluginState) Run(context.Context, func()) error { return nil }

func (s *pluginState) Sync(*backend.Pass) error {
	if s.suspect.Load() == nil {
		return nil
	}
	if !s.journal.MayRepair(pluginRulesKind, pluginRulesName) {
		return journal.ErrBackingOff
	}
	fault := s.suspect.Swap(nil)
	repaired, err := rules.Replay(s.conn)
	if err != nil {
		s.suspect.CompareAndSwap(nil, fault)
	} else if repaired {
		s.journal.Repaired(pluginRulesKind, pluginRulesName, *fault)
	}
	// A plugin is at work on the tables. The next pass tries again.
	if errors.Is(err, statefile.ErrLocked) {
		return nil
	}
	return err
}
