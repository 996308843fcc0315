// Package agent is twill's loop. On every wake-up it works out what the node
// should look like, from the store's leases and the host's links, and makes it so.
package agent

import (
	"context"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"twill/internal/backendset"
	"twill/internal/endpoints"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/leasecache"
	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/peers"
	"twill/internal/subsystem"
	"twill/subnet"
)

// heartbeat is how often the loop runs when nothing wakes it: to try again
// what failed, and to look at the few things that send no events. Waking is
// all that an idle agent pays for, so it is as rare as a repair within a second allows.
const heartbeat = 800 * time.Millisecond

// An Agent keeps one node's network in step with the cluster.
type Agent struct {
	options Options
	journal *journal.Journal
	// control is served on the root-only socket.
	control *http.ServeMux
	health  *health
	metrics *metrics
	wakeups chan struct{}
	errands chan func()
	// env is what subsystems get.
	env subsystem.Env
	// spawn runs background work until the agent stops, or the work is cancelled.
	spawn func(work func(ctx context.Context, wake func()) error) context.CancelFunc

	// The rest belongs to the loop's goroutine.
	kernel     *kernel.Kernel
	peers      *peers.Table
	endpoints  endpoints.Table
	subsystems []subsystem.Subsystem
	started    time.Time
	view       subnet.View
	// claimed is what the store was last asked to publish.
	claimed  subnet.Claim
	leases   *leasecache.Cache
	planner  planner
	backends *backendset.Set
	// pass holds the plan in force. Its Config is nil until there is one.
	pass model.Pass
	// refused holds the peers with an entry that the kernel refuses.
	refused map[model.PeerKey]bool
	// windowsPeers holds the accepted ones.
	windowsPeers map[model.PeerKey]bool
}

// Run runs the agent until ctx ends. Stopping leaves the data path up.
func Run(ctx context.Context, options Options) error {
	a := &Agent{
		options: options, journal: journal.New(options.Log), started: time.Now(),
		control: http.NewServeMux(), health: newHealth(options.Log),
		wakeups: make(chan struct{}, 1), errands: make(chan func()), windowsPeers: map[model.PeerKey]bool{},
	}
	a.peers = peers.NewTable(a.journal)
	a.metrics = newMetrics(a)
	a.leases = leasecache.Open(options.StateDir, options.Log)

	var err error
	if a.kernel, err = kernel.Open(a.journal); err != nil {
		return err
	}
	defer a.kernel.Close()
	nftables, err := nft.Open()
	if err != nil {
		return err
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	a.spawn = func(work func(context.Context, func()) error) context.CancelFunc {
		ctx, cancel := context.WithCancel(ctx)
		group.Go(func() error { return work(ctx, a.wake) })
		return cancel
	}
	a.env = subsystem.Env{
		Paths: options.Paths, Log: options.Log, Journal: a.journal, Jobs: job.NewRunner(ctx, a.wake), Nftables: nftables,
		Watches: options.Watches, Control: a.control, Inspect: a.inspect,
	}
	a.backends = backendset.New(a.env, a.kernel, a.peers, options.AllowBackendChange)
	for _, s := range options.Subsystems {
		if s, err = startSubsystem(s, a.env); err != nil {
			return err
		}
		a.subsystems = append(a.subsystems, s)
	}
	if err := a.serve(ctx); err != nil {
		return err
	}
	a.spawn(a.kernel.Watch)
	a.spawn(nftables.Run)
	if options.Kubernetes != nil {
		a.spawn(a.postEvents)
	}
	a.spawn(func(ctx context.Context, wake func()) error { options.Store.Run(ctx, wake); return nil })
	for _, s := range a.subsystems {
		a.spawn(s.Watch)
	}
	group.Go(func() error { return a.loop(ctx) })
	defer a.env.Jobs.Wait()
	return group.Wait()
}

// wake asks for a pass. Any goroutine may call it, as often as it likes.
func (a *Agent) wake() {
	select {
	case a.wakeups <- struct{}{}:
	default:
	}
}

// inspect runs look between two passes, where it may read the loop's state.
func (a *Agent) inspect(ctx context.Context, look func(*model.Pass)) error {
	done := make(chan struct{})
	select {
	case a.errands <- func() { look(&a.pass); close(done) }:
		<-done
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
