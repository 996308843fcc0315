// Package hostports keeps up the plugin's nftables tables, since the plugin runs
// only when a pod comes or goes.
package hostports

import (
	"errors"
	"sync/atomic"

	"twill/internal/cnistate"
	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/podrules"
	"twill/internal/smallfile"
	"twill/internal/subsystem"
)

// The kind and name under which the journal knows the plugin's tables.
const (
	repairKind = "host ports"
	repairName = "the plugin's nftables tables"
)

type hostPorts struct {
	subsystem.Base
	conn    *nft.Conn
	journal *journal.Journal
	// dirty, if not nil, says why the tables may differ from the plugin's records.
	dirty atomic.Pointer[string]
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &hostPorts{} }

func (*hostPorts) Name() string { return "host ports" }

func (s *hostPorts) Start(env subsystem.Env) (bool, error) {
	s.conn, s.journal = env.Nftables, env.Journal
	s.dirty.Store(new("changed while the agent was not running"))
	for _, table := range podrules.Tables {
		s.conn.Subscribe(nft.Interest{Table: table}, s.onChange)
	}
	return true, nil
}

// onChange passes over the plugin's own changes. They follow its records, and
// replaying those would take the lock that the next pod needs.
func (s *hostPorts) onChange(change nft.Change) {
	if !cnistate.IsPluginName(change.Program) {
		s.dirty.Store(new(change.String()))
	}
}

func (s *hostPorts) Sync(*model.Pass) error {
	if s.dirty.Load() == nil {
		return nil
	}
	if !s.journal.MayRepair(repairKind, repairName) {
		return journal.ErrBackingOff
	}
	fault := s.dirty.Swap(nil)
	repaired, err := podrules.Replay(s.conn)
	if err != nil {
		s.dirty.CompareAndSwap(nil, fault)
	} else if repaired {
		s.journal.Repaired(repairKind, repairName, *fault)
	}
	// A plugin is at work on the tables. The next pass tries again.
	if errors.Is(err, smallfile.ErrLocked) {
		return nil
	}
	return err
}
