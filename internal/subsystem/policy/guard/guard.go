// Package guard keeps isolated pods isolated while policy's nftables tables are missing
// or old, as after `nft flush ruleset` or `nft -f`. It attaches tc programs, which neither
// touches and which outlive the agent, to drop what the current tables have not seen.
//
//	isolated pod ─▶ port marks it ─▶ tables stamp their version ─▶ bridge's exits check the stamp
//	isolated pod ◀─ port checks the stamp ◀─ tables stamp their version
package guard

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cilium/ebpf"

	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/linux/tc"
	"twill/internal/subsystem/policy/ruleset"
)

// qdiscDelay is how long a new port waits if it needs a qdisc. The bandwidth
// plugin, later in the same ADD, fails on a port that already has one.
const qdiscDelay = 5 * time.Second

// A Role is what a device is to the guard.
type Role uint8

// The roles.
const (
	OpenPort Role = iota + 1
	IsolatedPort
	Bridge
)

// A Guard attaches its programs as a job. Its methods are safe for concurrent use.
type Guard struct {
	bpfDir string
	job    *job.Job

	mu      sync.Mutex
	subnets [2]netip.Prefix
	// wanted holds the devices' roles, by index. It is nil until Set, or a Stop that succeeds.
	wanted map[int]Role
	// since holds when a port appeared, if that was after the guard was turned on.
	since map[int]time.Time
	// changed holds the devices whose programs others may have removed.
	changed []int
	// oldest is the first version of the rules that counts, and loaded the programs' copy of it.
	oldest ruleset.Version
	loaded *ebpf.Variable

	// kernelMu is held while programs are attached, and guards the rest.
	kernelMu sync.Mutex
	programs *programs
	attached map[int]Role
}

// New returns a guard that has not touched the kernel.
func New(j *job.Job, bpfDir string) *Guard {
	return &Guard{job: j, bpfDir: bpfDir, oldest: ruleset.FirstVersion, since: map[int]time.Time{}, attached: map[int]Role{}}
}

// Set begins to guard some devices. The tables must stamp packets by now.
func (g *Guard) Set(subnets [2]netip.Prefix, roles map[int]Role) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if subnets == g.subnets && maps.Equal(roles, g.wanted) {
		return
	}
	maps.DeleteFunc(g.since, func(index int, _ time.Time) bool { return roles[index] == 0 })
	for index := range roles {
		if len(g.wanted) > 0 && g.wanted[index] == 0 {
			g.since[index] = time.Now()
		}
	}
	g.subnets, g.wanted = subnets, roles
	g.job.Restart(g.attach)
}

// Require has the guard treat rules older than a version as missing.
func (g *Guard) Require(version ruleset.Version) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.oldest = max(g.oldest, version); g.loaded == nil {
		return nil
	}
	return g.loaded.Set(g.oldest)
}

// Attach is Set without a job, for the calling goroutine's network namespace.
func Attach(ctx context.Context, bpfDir string, subnets [2]netip.Prefix, roles map[int]Role) error {
	g := New(nil, bpfDir)
	defer func() { g.programs.close() }()
	return g.attachAll(ctx, subnets, roles, nil)
}

// Recheck looks again at the guarded ones among some links.
func (g *Guard) Recheck(links kernel.LinkChanges) {
	g.mu.Lock()
	defer g.mu.Unlock()
	before := len(g.changed)
	for index := range g.wanted {
		if (links.All || slices.Contains(links.Indexes, index)) && !slices.Contains(g.changed, index) {
			g.changed = append(g.changed, index)
		}
	}
	if len(g.changed) > before {
		g.job.Submit(g.attach)
	}
}

// Stop returns once the guard, this agent's or an earlier one's, drops nothing.
// The tables may then go. Detaching is slow, and follows as a job.
func (g *Guard) Stop() error {
	g.mu.Lock()
	stopped := g.wanted != nil && len(g.wanted) == 0
	if !stopped {
		g.wanted = nil
	}
	g.mu.Unlock()
	if stopped {
		return nil
	}
	g.job.Cancel()
	g.kernelMu.Lock()
	defer g.kernelMu.Unlock()
	clear(g.attached)
	g.programs.close()
	g.programs = nil
	found, err := disarm(g.bpfDir)
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.wanted = map[int]Role{}
	if found {
		g.job.Submit(func(ctx context.Context) error { return detach(ctx, g.bpfDir) })
	}
	return nil
}

// State reports whether every device has its programs, or else what is in the way.
func (g *Guard) State() (armed bool, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.wanted) > 0 && !g.job.Busy(), g.job.Err()
}

func (g *Guard) attach(ctx context.Context) error {
	g.kernelMu.Lock()
	defer g.kernelMu.Unlock()
	g.mu.Lock()
	subnets, wanted, since := g.subnets, g.wanted, maps.Clone(g.since)
	for _, index := range g.changed {
		delete(g.attached, index)
	}
	g.changed = nil
	g.mu.Unlock()
	if len(wanted) == 0 {
		return nil
	}
	if err := g.attachAll(ctx, subnets, wanted, since); err != nil {
		return fmt.Errorf("a flush of nftables would open isolated pods until it is repaired: %w", err)
	}
	return nil
}

func (g *Guard) attachAll(ctx context.Context, subnets [2]netip.Prefix, wanted map[int]Role, since map[int]time.Time) (err error) {
	if g.programs == nil || g.programs.subnets != subnets {
		g.programs.close()
		clear(g.attached)
		if g.programs, err = loadPrograms(subnets); err != nil {
			return err
		}
		g.mu.Lock()
		g.loaded = g.programs.oldest
		g.mu.Unlock()
		if err := g.Require(ruleset.FirstVersion); err != nil {
			return err
		}
	}
	attacher, err := tc.NewAttacher(tc.Policy, g.bpfDir)
	if err != nil {
		return err
	}
	defer attacher.Close()
	maps.DeleteFunc(g.attached, func(index int, role Role) bool { return wanted[index] != role })
	due := slices.DeleteFunc(slices.Collect(maps.Keys(wanted)), func(index int) bool { return g.attached[index] != 0 })
	devices, err := attacher.Read(kernel.LinkChanges{Indexes: due})
	if err != nil {
		return err
	}
	var waiting error
	for _, index := range slices.Sorted(maps.Keys(devices)) {
		device := devices[index]
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if time.Since(since[index]) < qdiscDelay && attacher.NeedsQdisc(device) {
			waiting = fmt.Errorf("%w for a new pod", journal.ErrWaiting)
		} else if failure := g.programs.attach(attacher, device, wanted[index]); failure == nil {
			g.attached[index] = wanted[index]
		} else if err == nil && !kernel.IsGone(failure) {
			err = fmt.Errorf("%s: %w", device.Link.Attrs().Name, failure)
		}
	}
	if err == nil {
		err = waiting
	}
	return errors.Join(err, prune(attacher, wanted))
}

// prune removes the pins of devices that have gone.
func prune(attacher *tc.Attacher, wanted map[int]Role) (err error) {
	for _, index := range attacher.Pinned() {
		if wanted[index] == 0 {
			err = errors.Join(err, attacher.Unpin(index))
		}
	}
	return err
}
