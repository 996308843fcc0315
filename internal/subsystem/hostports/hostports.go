// Package hostports keeps up the plugin's nftables tables, since the plugin runs
// only when a pod comes or goes.
package hostports

import (
	"errors"
	"sync/atomic"

	"twill/internal/cni/rules"
	"twill/internal/cnistate/statefile"
	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/ops/install"
	"twill/internal/subsystem"
)

// The kind and name under which the journal knows the plugin's tables.
const (
	pluginRulesKind = "host ports"
	pluginRulesName = "the plugin's nftables tables"
)

type pluginState struct {
	subsystem.Base
	conn    *nft.Conn
	journal *journal.Journal
	// suspect, if not nil, says why the tables may differ from the plugin's records.
	suspect atomic.Pointer[string]
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &pluginState{} }

func (*pluginState) Name() string { return "host ports" }

func (s *pluginState) Start(env subsystem.Env) (bool, error) {
	s.conn, s.journal = env.Nftables, env.Journal
	s.suspect.Store(new("changed while the agent was not running"))
	for _, table := range rules.Tables {
		s.conn.Subscribe(nft.Interest{Table: table}, s.hear)
	}
	return true, nil
}

// hear passes over the plugin's own changes. They follow its records, and
// replaying those would take the lock that the next pod needs.
func (s *pluginState) hear(change nft.Change) {
	if !install.IsPluginName(change.Program) {
		s.suspect.Store(new(change.String()))
	}
}

func (s *pluginState) Sync(*model.Pass) error {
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
