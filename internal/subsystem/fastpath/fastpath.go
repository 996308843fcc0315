// Package fastpath lets the packets of pods' connections skip the bridge,
// netfilter, routing and the VXLAN device.
//
// It keeps no model of the node. Its eBPF programs, in bpf/, watch what the slow
// path does to one packet of a flow, and do the same to the next ones. This
// package attaches them, renews their lease while nothing stands in the way,
// and keeps conntrack's entries right while conntrack does not see the packets.
package fastpath

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/pflag"

	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/linux/tc"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// subject is not the subsystem's name, because its problems leave the node ready.
const subject = "fast path flows"

// A FastPath never makes the node unready, since the slow path carries whatever it does not.
type FastPath struct {
	subsystem.Base
	off     bool
	paths   subsystem.Paths
	log     *slog.Logger
	journal *journal.Journal
	started time.Time

	// attaching loads the programs and keeps them on their hooks. It owns hooks.
	attaching *job.Job
	hooks     *hooks
	// managing is the flow manager.
	managing *job.Job

	// These belong to Sync.
	host    *kernel.Host
	traffic trafficMeter

	programs atomic.Pointer[programs]
	counts   counts

	mu sync.Mutex
	// layout and changes are the input of the next run of attaching.
	layout  layout
	changes kernel.LinkChanges
	// reason says why the fast path is off, and is empty while it is on.
	reason      string
	unsupported bool
	// limits says what a running fast path leaves to the slow path, and why.
	limits     limits
	interfaces []Interface
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &FastPath{reason: "starting"} }

// Name implements subsystem.Subsystem.
func (*FastPath) Name() string { return "fast path" }

// Flags implements subsystem.Subsystem.
func (f *FastPath) Flags(flags *pflag.FlagSet) {
	flags.Func("fast-path", "the eBPF fast path's `mode`: auto runs it wherever it can, and off removes it (default auto)", func(text string) error {
		mode := strings.ToLower(strings.TrimSpace(text))
		if mode != "auto" && mode != "off" {
			return errors.New("use auto or off")
		}
		f.off = mode == "off"
		return nil
	})
}

// Start implements subsystem.Subsystem.
func (f *FastPath) Start(env subsystem.Env) (bool, error) {
	f.paths, f.log, f.journal, f.started = env.Paths, env.Log, env.Journal, time.Now()
	f.attaching, f.managing = env.Jobs.New(), env.Jobs.New()
	ReportEndpoint.Handle(env.Control, func(ctx context.Context, _ struct{}) (Report, error) { return f.report(ctx, env.Inspect) })
	if f.off {
		f.setReason("turned off by --fast-path")
	}
	return !f.off, nil
}

// Sync hands what has changed to the attaching job, and has every flow learned
// again after a change that may have moved it.
func (f *FastPath) Sync(pass *model.Pass) error {
	f.journal.Report(subject, errors.Join(f.attaching.Err(), f.managing.Err()))
	if !pass.Listed && f.host == nil {
		return nil // Routes come first.
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.unsupported {
		return nil
	}
	relaid := pass.Replanned || pass.Host != f.host
	if relaid {
		f.host, f.layout = pass.Host, layoutOf(pass)
		if len(f.layout.unused) > 0 {
			_ = addQdiscs(f.paths.BPFDir, f.layout.unused) // Attaching tries again, and reports a failure.
		}
	}
	programs := f.programs.Load()
	peerLeft := slices.ContainsFunc(pass.Changed, func(c model.PeerChange) bool { return c.Old != nil })
	if programs != nil && (relaid || peerLeft || pass.Links.Deleted) {
		programs.relearn()
	}
	f.changes.Merge(pass.Links)
	// A new pod is of no interest before the heartbeat, so its start shares the CPU with nothing.
	if relaid || pass.Tick && (f.changes.Any() || programs != nil && f.traffic.moved(programs)) {
		endpoints := pass.Endpoints
		f.attaching.Submit(func(ctx context.Context) error { return f.attach(ctx, endpoints) })
	}
	return nil
}

func (f *FastPath) attach(ctx context.Context, endpoints func() (*model.Endpoints, error)) error {
	f.mu.Lock()
	layout, changes := f.layout, f.changes
	f.changes = kernel.LinkChanges{}
	f.mu.Unlock()

	if f.hooks == nil {
		if err := f.load(ctx, layout); errors.As(err, new(unsupportedError)) {
			f.mu.Lock()
			f.unsupported = true
			f.mu.Unlock()
			return f.turnOff(err.Error())
		} else if err != nil {
			if ctx.Err() == nil {
				f.setReason(err.Error())
			}
			return err
		}
	}
	err := f.hooks.update(ctx, layout, changes, endpoints)
	interfaces := f.hooks.interfaces()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.interfaces = interfaces
	return err
}

// load loads the programs, which then last as long as the agent.
func (f *FastPath) load(ctx context.Context, l layout) error {
	attacher, err := tc.NewAttacher(tc.FastPath, f.paths.BPFDir)
	if err != nil {
		return err
	}
	programs, err := loadPrograms([2]bool{l.networks[0].IsValid(), l.networks[1].IsValid()})
	if err == nil {
		if err = adopt(ctx, attacher, l, f.started.Add(leaseTime)); err != nil {
			err = errors.Join(err, programs.Close())
		}
	}
	if err != nil {
		attacher.Close()
		return err
	}
	f.hooks = newHooks(programs, attacher, f.log)
	f.programs.Store(programs)
	f.managing.Submit(func(ctx context.Context) error {
		manager := flowManager{programs: programs, counts: &f.counts, bpfDir: f.paths.BPFDir, layout: f.currentLayout, setLimits: f.setLimits}
		err := manager.run(ctx, func() { f.setReason(""); f.managing.Recovered() })
		if err != nil && ctx.Err() == nil {
			f.setReason(err.Error())
		}
		return err
	})
	return nil
}

func (f *FastPath) currentLayout() layout {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.layout
}

func (f *FastPath) setLimits(l limits) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if l.all != f.limits.all && l.all == "" {
		f.log.Info("the fast path no longer stands aside")
	} else if l.all != f.limits.all {
		f.log.Info("the fast path stands aside", "reason", l.all)
	}
	f.limits = l
}

// turnOff removes what any agent has attached.
func (f *FastPath) turnOff(reason string) error {
	removal := subsystem.Removal{Paths: f.paths}
	if err := errors.Join(f.Remove(context.Background(), &removal), removal.Finish()); err != nil {
		return err
	}
	f.setReason(reason)
	return nil
}

func (f *FastPath) setReason(reason string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch reason {
	case f.reason:
	case "":
		f.log.Info("the fast path is on")
	default:
		f.log.Info("the fast path is off", "reason", reason)
	}
	f.reason = reason
}

// Remove takes the programs and their pins off the node, which leaves all traffic to the slow path.
func (*FastPath) Remove(ctx context.Context, removal *subsystem.Removal) error {
	attacher, err := tc.NewAttacher(tc.FastPath, removal.BPFDir)
	if err != nil {
		return err
	}
	defer attacher.Close()
	devices, err := attacher.Read(kernel.LinkChanges{All: true})
	if err != nil {
		return err
	}
	if !removal.DryRun && slices.ContainsFunc(slices.Collect(maps.Values(devices)), attacher.Attached) {
		// The file is gone only where the pods' network goes too.
		text, _ := os.ReadFile(removal.SubnetFile)
		if env, invalid := subnet.ParseEnv(text); invalid == nil {
			err = releaseConnections(ctx, env.Networks, time.Now().Add(leaseTime))
		}
	}
	for _, index := range slices.Sorted(maps.Keys(devices)) {
		if d := devices[index]; attacher.Attached(d) {
			removal.Do("the fast path's programs on "+d.Link.Attrs().Name, func() error { return attacher.Detach(d) })
		}
	}
	removal.Files(attacher.Pins())
	return err
}
