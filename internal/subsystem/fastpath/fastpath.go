// Package fastpath lets the packets of established connections skip the bridge,
// netfilter, routing and the VXLAN device, and other packets skip the last.
//
// It keeps no model of the node. Its eBPF programs, in bpf/, watch what the slow
// path does to one packet of a flow, and for a second do the same to the rest.
// This package attaches them, admits the flows that conntrack has established,
// and keeps conntrack content while it no longer sees their packets.
package fastpath

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
)

// DefaultBPFDir is where hosts mount the BPF file system.
const DefaultBPFDir = "/sys/fs/bpf"

// subject is the fast path's in the journal.
const subject = "fast path flows"

// Options configures the fast path.
type Options struct {
	// Off removes the fast path, where it would otherwise run wherever it can.
	Off bool
	// BPFDir is where the BPF file system is mounted.
	BPFDir string
}

// A FastPath is a stage of the agent. It never makes the node unready, since
// the slow path carries whatever it does not.
type FastPath struct {
	subsystem.Base
	options Options
	log     *slog.Logger
	journal *journal.Journal

	// These belong to Sync. The channel holds the latest layout, until Run takes it.
	host    *kernel.Host
	useful  bool
	layouts chan layout

	admitted atomic.Uint64

	mu         sync.Mutex
	programs   *programs // Nil unless it is running, as hooks is.
	hooks      *hooks
	reason     string
	interfaces []Interface
}

// Sync hands the node's layout to Run, and has every flow learned again after
// a change that may have moved it.
func (f *FastPath) Sync(pass *model.Pass) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if pass.Tick && f.hooks != nil {
		f.hooks.look()
	}
	wasUseful := f.useful
	f.useful = f.useful || useful(pass)
	if !pass.Listed && f.host == nil {
		return nil // Routes come first.
	}
	relaid := pass.Replanned || pass.Host != f.host || f.useful != wasUseful
	if relaid {
		f.host = pass.Host
		select {
		case <-f.layouts:
		default:
		}
		f.layouts <- layoutOf(pass, f.useful)
	}
	if f.programs != nil && (relaid || slices.ContainsFunc(pass.Changed, func(c model.PeerChange) bool { return c.Old != nil })) {
		f.programs.relearn()
	}
	return nil
}

// Watch runs the fast path until ctx ends, or says why it cannot. Unlike other
// stages it writes to the kernel itself: attaching a program can block for tens
// of milliseconds, and nothing else touches its hooks and maps.
func (f *FastPath) Watch(ctx context.Context, _ func()) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case l := <-f.layouts:
			if !l.useful {
				f.turnOff("the backend reaches its peers by neither VXLAN nor plain routes")
				continue
			}
			if err := f.run(ctx, l); err != nil && ctx.Err() == nil {
				f.turnOff(err.Error())
			}
			return nil
		}
	}
}

// turnOff removes what any agent has attached, and says why, once.
func (f *FastPath) turnOff(reason string) {
	if f.summary().Reason == reason {
		return
	}
	_, err := Remove(f.options.BPFDir, false)
	f.journal.Report(subject, err)
	f.mu.Lock()
	f.reason, f.interfaces = reason, nil
	f.mu.Unlock()
	f.log.Info("the fast path is off", "reason", reason)
}

func (f *FastPath) run(ctx context.Context, first layout) error {
	programs, err := loadPrograms()
	if err != nil {
		return err
	}
	defer programs.Close()
	warden, err := newWarden(programs, &f.admitted, f.journal)
	if err != nil {
		return err
	}
	defer warden.close()
	hooks, err := newHooks(programs, f.options.BPFDir, f.log, f.setInterfaces)
	if err != nil {
		return err
	}
	defer hooks.close()

	hooks.lay(first)
	f.setRunning(programs, hooks)
	defer f.setRunning(nil, nil)
	f.log.Info("the fast path is on")

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return hooks.run(ctx, f.layouts) })
	group.Go(func() error { return warden.run(ctx, first.subnets) })
	return group.Wait()
}

func (f *FastPath) setRunning(p *programs, h *hooks) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.programs, f.hooks, f.reason = p, h, ""
	if p == nil {
		f.reason = "stopping"
	}
}

func (f *FastPath) setInterfaces(interfaces []Interface) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.interfaces = interfaces
}
