// Package domains applies the domainNames of ClusterNetworkPolicies. It holds each
// DNS answer to a selected pod until the kernel lets that pod reach its addresses.
//
// It changes no packet and answers no query. While the agent is down the answers
// pass unseen, and the kernel keeps and expires what was allowed.
package domains

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"twill/internal/job"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
	"twill/internal/subsystem/policy"
)

// The journal's subjects. None makes the node unready: what fails here only denies.
const (
	resolverSubject = "cluster DNS"
	queueSubject    = "DNS queue"
	rulesSubject    = "DNS rules"
	trimSubject     = "domain connections"
	grantSubject    = "domain addresses"
)

// Subsystem follows the enforcer's plans, so it comes after the enforcer in the list.
type Subsystem struct {
	subsystem.Base
	registry
	env               subsystem.Env
	rulesJob, trimJob *job.Job
	// unsettled says that the rules or the queue failed, and wait for another try.
	unsettled atomic.Bool

	// rulesMu guards the rest. Jobs hold it while they write, so the loop must never take it.
	rulesMu   sync.Mutex
	plan      *policy.Plan
	resolvers resolverWatch
	table     *nft.Table
	// toQueue is the statement that this kernel has to queue a packet, once that is known.
	toQueue nft.Expr
	queue   *servedQueue
}

// Name implements subsystem.Subsystem.
func (*Subsystem) Name() string { return "domain names" }

// Flags implements subsystem.Subsystem.
func (s *Subsystem) Flags(flags *pflag.FlagSet) {
	flags.Var(&s.resolvers.configured, "cluster-dns", "the resolvers whose answers count for domainNames in policies (default: the kube-dns Service and NodeLocal DNSCache)")
	flags.DurationVar(&s.grace, "domain-grace-period", time.Minute, "how long an address of an allowed domain name outlasts its TTL")
}

// Enable turns it on. It must share the Conn that policy's table is written through.
func (s *Subsystem) Enable(conn *nft.Conn) { s.conn = conn }

// Start implements subsystem.Subsystem.
func (s *Subsystem) Start(env subsystem.Env) (bool, error) {
	if s.grace < time.Second {
		return false, fmt.Errorf("--domain-grace-period=%s leaves no time to use an answer whose TTL is 0; give 1s or more", s.grace)
	}
	if s.conn == nil {
		return false, nil
	}
	s.env, s.rulesJob, s.trimJob = env, env.Jobs.New(), env.Jobs.New()
	s.trimDue = func() { s.trimJob.Submit(s.trim) }
	s.table = s.conn.Table(Table, env.Journal)
	s.table.RepairAtOnce = true
	s.conn.Subscribe(nft.Interest{Table: Table}, func(nft.Change) { s.schedule() })
	return true, nil
}

func (s *Subsystem) schedule() {
	s.rulesJob.Submit(func(context.Context) error {
		s.rulesMu.Lock()
		defer s.rulesMu.Unlock()
		s.settle()
		return nil
	})
}

// Follow takes a plan before its rules go in, so that a new pod's first answer is
// seen, and no pod inherits another's addresses. After an error they must not go in.
func (s *Subsystem) Follow(cluster *policy.Cluster, plan *policy.Plan) error {
	s.rulesMu.Lock()
	defer s.rulesMu.Unlock()
	if plan == s.plan {
		return nil
	}
	if err := s.follow(plan); err != nil {
		return err
	}
	cluster.SetAnswers(s.Answers)
	// The resolvers must be known before the node's first such pod starts.
	inUse := slices.ContainsFunc(cluster.ClusterPolicies(), func(p *policy.Policy) bool { return len(p.Domains()) > 0 })
	s.resolvers.setOpen(inUse, s.env.Watches, s.schedule)
	s.plan = plan
	s.settle()
	return nil
}

// settle brings the queue and its rules up to date. Before the first plan, and
// while the resolvers are not known, those of the last agent stay.
func (s *Subsystem) settle() {
	if s.plan == nil {
		return
	}
	s.mu.Lock()
	pods := slices.Collect(maps.Keys(s.pods))
	s.mu.Unlock()
	resolvers, problem := s.resolvers.current()
	queueErr := s.setQueueOpen(len(pods) > 0)
	var rulesErr error
	if len(pods) == 0 || resolvers != nil {
		rulesErr = s.writeRules(pods, resolvers)
	}
	if len(pods) == 0 {
		problem = nil
		s.env.Journal.Report(grantSubject, nil)
	}
	s.env.Journal.Report(resolverSubject, problem)
	s.env.Journal.Report(queueSubject, queueErr)
	s.env.Journal.Report(rulesSubject, rulesErr)
	s.unsettled.Store(queueErr != nil || rulesErr != nil)
}

func (s *Subsystem) writeRules(pods []netip.Addr, resolvers []resolver) error {
	if s.toQueue == nil && len(pods) > 0 {
		// A failed write of the table would unregister hooks, and the kernel then drops all that is queued.
		toQueue := nft.Queue(queueNumber)
		if err := s.conn.Try(nft.Rule{toQueue}); errors.Is(err, unix.ENOENT) {
			toQueue = nft.XtablesQueue(queueNumber)
		} else if err != nil {
			return err
		}
		s.toQueue = toQueue
	}
	s.table.Replace(rules(pods, resolvers, s.toQueue))
	err := s.table.Commit()
	if errors.Is(err, unix.ENOENT) {
		s.toQueue = nil
		return fmt.Errorf("%w; domainNames needs the kernel's nft_queue module", err)
	}
	return err
}

// Sync implements subsystem.Subsystem.
func (s *Subsystem) Sync(pass *model.Pass) error {
	if pass.Tick {
		s.env.Journal.Report(trimSubject, s.trimJob.Err())
	}
	if pass.Tick && s.unsettled.Load() {
		s.schedule()
	}
	return nil
}

// Section is this subsystem's part of the status, while it selects a pod.
const Section = status.Section[Status]("domainNames")

// Status counts the selected pods, and their addresses.
type Status struct {
	Pods int `json:"pods"`
	// Addresses counts those that are kept, which includes some that have expired.
	Addresses int `json:"addresses"`
	// Refused counts those that were past a pod's limit.
	Refused uint64 `json:"refused"`
}

// Status implements subsystem.Subsystem.
func (s *Subsystem) Status() (status.Report, error) {
	s.mu.Lock()
	counts := Status{Refused: s.refused}
	for p := range s.each {
		counts.Pods, counts.Addresses = counts.Pods+1, counts.Addresses+len(p.grants)
	}
	s.mu.Unlock()
	if counts.Pods == 0 {
		return status.Report{}, nil
	}
	report, err := Section.Report(counts)
	report.Rows = []status.Row{{Text: fmt.Sprintf("domain names\t%d pods, %d addresses, %d refused", counts.Pods, counts.Addresses, counts.Refused)}}
	report.Metrics = []status.Metric{
		status.Gauge("domain_addresses", "Addresses kept for the domainNames of policies.", counts.Addresses),
		status.Counter("domain_addresses_refused", "Addresses of allowed names that were past a pod's limit.", counts.Refused),
	}
	return report, err
}

// Remove implements subsystem.Subsystem.
func (*Subsystem) Remove(_ context.Context, removal *subsystem.Removal) error {
	removal.Tables(Table)
	return nil
}
