// Package hostports keeps up the plugin's nftables tables, since the plugin runs
// only when a pod comes or goes.
package hostports

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"twill/internal/cnistate"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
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

// newAddresses is the one reason for a replay that is no repair.
var newAddresses = "the node's addresses changed"

type hostPorts struct {
	subsystem.Base
	conn    *nft.Conn
	journal *journal.Journal
	jobs    *job.Runner
	// dirty, if not nil, says why the tables may differ from the plugin's records.
	dirty atomic.Pointer[string]
	// addresses is what listedAddresses said of host.
	host      *kernel.Host
	addresses []netip.Prefix
	// damaged says that some entry's file could not be read.
	damaged bool
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &hostPorts{} }

func (*hostPorts) Name() string { return "host ports" }

func (s *hostPorts) Start(env subsystem.Env) (bool, error) {
	s.conn, s.journal, s.jobs = env.Nftables, env.Journal, env.Jobs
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

func (s *hostPorts) Sync(pass *model.Pass) error {
	if s.damaged && pass.Tick {
		s.reportDamage()
	}
	if pass.Host != s.host {
		if addresses := listedAddresses(pass.Host); !slices.Equal(addresses, s.addresses) {
			s.addresses = addresses
			s.dirty.CompareAndSwap(nil, &newAddresses)
		}
		s.host = pass.Host
	}
	if s.dirty.Load() == nil {
		return nil
	}
	if !s.journal.MayRepair(repairKind, repairName) {
		return journal.ErrBackingOff
	}
	fault := s.dirty.Swap(nil)
	repaired, err := podrules.Replay(s.conn, func(moved podrules.Moved) {
		// A job of its own, since a later replay may be about other ports.
		s.jobs.New().Submit(func(context.Context) error { return moved.DeleteStaleFlows() })
	})
	if err != nil {
		s.dirty.CompareAndSwap(nil, fault)
	} else if repaired && fault != &newAddresses {
		s.journal.Repaired(repairKind, repairName, *fault)
	}
	// A plugin is at work on the tables. The next pass tries again.
	if errors.Is(err, smallfile.ErrLocked) {
		return nil
	}
	s.reportDamage()
	return err
}

// listedAddresses returns the node's own addresses if the tables list them, as they
// do where Services' addresses are the node's too.
func listedAddresses(host *kernel.Host) (addresses []netip.Prefix) {
	listed := false
	for _, link := range host.Interfaces {
		if podrules.IsServiceLink(link.Name) {
			listed = true
		} else {
			addresses = append(addresses, link.Addresses...)
		}
	}
	if !listed {
		return nil
	}
	return addresses
}

// reportDamage names an entry that cannot be read. Its rules stay in force, so the node stays ready.
func (s *hostPorts) reportDamage() {
	entries, _ := cnistate.RuleEntries() // Replay reports that.
	var problem error
	if i := slices.IndexFunc(entries, cnistate.RuleEntry.Damaged); i >= 0 {
		problem = fmt.Errorf("%s is damaged, so a firewall reload would end its rules; restart %s", entries[i].Path(), podName(entries[i]))
	}
	s.damaged = problem != nil
	s.journal.Report("host port records", problem)
}
