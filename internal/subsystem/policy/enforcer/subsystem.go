package enforcer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/pflag"

	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/linux/sysctl"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/domains"
	"twill/internal/subsystem/policy/guard"
	"twill/internal/subsystem/policy/recorder"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// Subsystem hands each pass to the enforcer's job, and reports the job's last result.
type Subsystem struct {
	subsystem.Base
	mode     model.Mode
	nodeOpen bool
	env      subsystem.Env
	job      *job.Job
	guard    *guard.Guard
	throttle throttle
	domains  *domains.Subsystem

	// node is the job's input, which is nil before the first pass, and last its output.
	node atomic.Pointer[node]
	last atomic.Pointer[result]

	// mu is held by the job, so the loop must never take it.
	mu       sync.Mutex
	enforcer *enforcer

	// The rest belongs to the loop.
	module         subsystem.Poll
	namespaceDrops namespaceDrops
}

// A result is how one run of the job left the node. It never changes.
type result struct {
	state     State
	stale     bool
	policies  int
	subnets   [2]netip.Prefix
	endpoints *model.Endpoints
	plan      *policy.Plan
	hidden    []*policy.Pod
	err       error
}

// New returns the subsystem, which hands each of its plans to that for domain names.
func New(names *domains.Subsystem) *Subsystem { return &Subsystem{domains: names} }

// Name implements subsystem.Subsystem.
func (*Subsystem) Name() string { return "policy" }

// Flags implements subsystem.Subsystem.
func (s *Subsystem) Flags(flags *pflag.FlagSet) {
	s.mode = model.Off
	flags.Var(&s.mode, "network-policy", "apply NetworkPolicies: enforce, audit or off")
	flags.BoolVar(&s.nodeOpen, "allow-pod-to-node", false, "let a pod reach its own node whatever its policies say, as Flannel's policy add-on does")
}

// Start implements subsystem.Subsystem.
func (s *Subsystem) Start(env subsystem.Env) (bool, error) {
	s.env = env
	s.last.Store(&result{})
	StatusEndpoint.Handle(env.Control, func(context.Context, struct{}) (Status, error) { return s.details() })
	ExplainEndpoint.Handle(env.Control, func(_ context.Context, query policy.Query) (Explanation, error) {
		verdict, err := s.explain(query)
		return Explanation{Verdict: verdict, Mode: string(s.mode)}, err
	})
	records := recorder.New(env, s, podKind, s.mode == model.Audit)
	if s.mode == model.Off {
		return false, nil
	}
	if env.Watches == nil {
		return false, fmt.Errorf("--network-policy=%s needs Kubernetes; add --kube-subnet-mgr, or turn it off", s.mode)
	}
	s.job = env.Jobs.New()
	// The loop must not wait for a large transaction.
	var err error
	if env.Nftables, err = env.Nftables.Dedicated(); err != nil {
		return false, err
	}
	s.throttle.wake = s.schedule
	s.domains.Enable(env.Nftables)
	s.enforcer = newEnforcer(env, s.domains, s.mode == model.Audit, s.schedule)
	s.enforcer.nodeOpen, s.enforcer.recorder, s.guard = s.nodeOpen, records, s.enforcer.guard
	s.last.Store(&result{state: Starting})
	// The tables have subscribed already, so they know of a change before the job runs.
	for _, table := range []nft.ID{ruleset.InetTable, ruleset.BridgeTable} {
		env.Nftables.Subscribe(nft.Interest{Table: table}, func(nft.Change) { s.schedule() })
	}
	// The list of policies then arrives while the node gets its lease.
	s.enforcer.watches.policies.open(policyKind, env.Watches, s.throttle.request)
	s.enforcer.watches.clusterPolicies.open(clusterPolicyKind, env.Watches, s.throttle.request)
	return true, nil
}

// schedule asks for a run of the job. Any goroutine may call it.
func (s *Subsystem) schedule() {
	if s.node.Load() != nil {
		s.job.Submit(s.run)
	}
}

// run never fails, since the job would then pause before it repairs a flush.
// The heartbeat retries.
func (s *Subsystem) run(context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.throttle.ran(time.Now())
	e := s.enforcer
	err := e.sync(*s.node.Load())
	s.last.Store(&result{
		state: e.state, stale: e.watches.stale() != nil, policies: e.cluster.Policies(),
		subnets: e.node.subnets, endpoints: e.endpoints, plan: e.plan, hidden: e.hidden, err: err,
	})
	return nil
}

// Sync implements subsystem.Subsystem.
func (s *Subsystem) Sync(pass *model.Pass) error {
	last := s.last.Load()
	if known := s.node.Load(); known == nil || pass.Replanned || pass.Host != known.host {
		s.node.Store(&node{
			name: pass.Node.Name, subnets: pass.Node.Subnets, networks: pass.Node.Networks, podNetworks: podNetworksOf(pass.Node), host: pass.Host,
			endpoints: pass.Endpoints, rereadEndpoints: pass.RereadEndpoints,
		})
		s.schedule()
	} else if last.err != nil && pass.Tick || last.state.hasRules() && endpointsDiffer(pass, last) {
		s.schedule()
	}

	if pass.Links.Any() {
		s.guard.Recheck(pass.Links)
	}
	_, guardErr := s.guard.State()
	s.env.Journal.Report(guardSubject, guardErr)

	if last.subnets != pass.Node.Subnets {
		return subsystem.HoldPods(fmt.Errorf("%w for the rules of the node's subnets", journal.ErrWaiting))
	}
	err := cmp.Or(s.checkModule(pass, last.state), last.err)
	if errors.Is(err, journal.ErrWaiting) {
		return err
	}
	return subsystem.HoldPods(err)
}

// endpointsDiffer reports whether the job has yet to see the node's pods as they are.
func endpointsDiffer(pass *model.Pass, last *result) bool {
	table, err := pass.Endpoints()
	if err != nil || last.err != nil {
		return pass.Links.Any() || pass.Tick // Each run wakes the loop, so a failure must not cause the next.
	}
	return table != last.endpoints
}

// checkModule fails if the kernel cannot show bridged IPv6 to the rules. Pods have
// link-local addresses even where the cluster has no IPv6.
func (s *Subsystem) checkModule(pass *model.Pass, state State) error {
	if !state.hasRules() {
		return nil
	}
	return s.module.Do(pass, func(*model.Pass) error {
		_, err := sysctl.Dir(s.env.SysctlDir).IsOn(sysctl.BridgeFiltering[subnet.IPv6])
		return err
	})
}

// Remove implements subsystem.Subsystem.
func (*Subsystem) Remove(ctx context.Context, removal *subsystem.Removal) error {
	removal.Last(func() error {
		err := guard.Remove(ctx, removal)
		if !removal.DryRun {
			err = errors.Join(err, unlockBridges(removal.Nftables))
		}
		removal.Tables(ruleset.InetTable, ruleset.BridgeTable)
		removal.Files(filepath.Join(removal.StateDir, savedFile), filepath.Join(removal.StateDir, openPodsFile))
		return err
	})
	return nil
}
