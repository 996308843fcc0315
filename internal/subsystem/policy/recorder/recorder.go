// Package recorder tells which connections a node's pods have. It always keeps
// those that policy denies, and follows the others only while someone looks.
package recorder

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"twill/internal/connections"
	"twill/internal/job"
	"twill/internal/linux/nflog"
	"twill/internal/subsystem"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
)

// The limits on the denials that a node keeps, and logs.
const (
	maxDenials, maxSourceDenials = 4096, 256
	denialLifetime               = time.Hour

	logEvery, logBurst = 6 * time.Second, 20
	// logsPerSource is how many of a source's records are logged, so that a scan leaves room for others.
	logsPerSource = 5

	subject = "policy records"
)

// An Enforcer is what the recorder asks of policy. Any goroutine may ask.
type Enforcer interface {
	// Identify returns the pod that has an address, or nil if policy does not know.
	Identify(addr netip.Addr) *policy.Pod
	// Decide gives a verdict, and the domain name by which the source found the destination.
	Decide(connection policy.Connection) (verdict policy.Verdict, domain string)
	// Denied counts all the packets that the kernel has denied.
	Denied() uint64
}

// A Recorder is safe for concurrent use.
type Recorder struct {
	env      subsystem.Env
	enforcer Enforcer
	// denied is the verdict of a denial: Audited, if the node only audits.
	denied connections.Verdict
	pods   *PodKind
	job    *job.Job
	logs   *rate.Limiter

	mu sync.Mutex
	// started says that Start has been called, and listening that it succeeded.
	started, listening bool
	denials            *table
	// recorded counts the packets that have reached denials, and earlier those denied before Start.
	recorded, earlier uint64
	observers         map[*observer]bool
}

// New returns a recorder that answers on the control socket, and costs nothing until Start.
func New(env subsystem.Env, enforcer Enforcer, pods *PodKind, audit bool) *Recorder {
	r := &Recorder{
		env: env, enforcer: enforcer, denied: connections.Denied, pods: pods, job: env.Jobs.New(),
		logs: rate.NewLimiter(rate.Every(logEvery), logBurst), observers: map[*observer]bool{},
		denials: newTable(maxDenials, maxSourceDenials),
	}
	if r.denials.lifetime = denialLifetime; audit {
		r.denied = connections.Audited
	}
	Stream.Handle(env.Control, r.observe)
	return r
}

// Start begins to record denials, unless it has, and reports whether the rules may
// log them. Policy must not depend on the modules for that.
func (r *Recorder) Start() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.started {
		return r.listening
	}
	err := ruleset.TryLog(r.env.Nftables)
	if r.started, r.listening = true, err == nil; err != nil {
		r.env.Journal.Report(subject, fmt.Errorf("denied connections are not recorded: %w; load the modules nft_log and nft_limit, and restart the agent", err))
		return false
	}
	r.recorded, r.earlier = 0, r.enforcer.Denied()
	r.job.Restart(r.listen)
	return true
}

// Stop undoes Start. The records stay.
func (r *Recorder) Stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.started {
		r.started, r.listening = false, false
		r.job.Cancel()
		r.env.Journal.Report(subject, nil)
	}
}

func (r *Recorder) listen(ctx context.Context) error {
	conn, err := nflog.Listen(ruleset.LogGroup)
	if err != nil {
		r.env.Journal.Report(subject, fmt.Errorf("denied connections are not recorded: %w; check that the kernel has nfnetlink_log, and that no other program has that group", err))
		return err
	}
	r.env.Journal.Report(subject, nil)
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for {
		packets, err := conn.Read()
		if err != nil {
			return errors.Join(err, ctx.Err())
		}
		for _, packet := range packets {
			r.record(packet)
		}
	}
}

func (r *Recorder) record(packet nflog.Packet) {
	direction, isReply := ruleset.ParseLogPrefix(packet.Prefix)
	f := flowOfPacket(packet.Tuple, isReply)
	seen := record{flow: f, sourcePod: r.enforcer.Identify(f.Source), destinationPod: r.enforcer.Identify(f.Destination), verdict: r.denied}
	verdict, domain := r.enforcer.Decide(f.Connection)
	decision := verdict.Ingress
	if direction == policy.Egress {
		decision = verdict.Egress
	}
	if decision.Allowed {
		decision = policy.Decision{Reason: "the rules were changing"}
	}
	seen.reason, seen.domain = decision.Reason, domain
	seen.cite(decision)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.recorded++
	if r.denials.add(seen) && r.denials.bySource[f.Source] <= logsPerSource && r.logs.Allow() {
		c := seen.describe(nil)
		r.env.Log.Info("connection "+string(r.denied), "source", c.Source.String(), "destination", c.Destination.String(),
			"port", c.PortName(), "direction", direction.String(), "policies", strings.Join(c.Policies, ","))
	}
	for o := range r.observers {
		o.add(seen)
	}
}

// history returns the denials that are kept, and what is missing from them.
func (r *Recorder) history() (records []record, notes []string) {
	denied := r.enforcer.Denied()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.denials.expire()
	records, notes = r.denials.list()
	switch {
	case r.started && (!r.listening || r.job.Err() != nil):
		notes = append(notes, "denied connections are not being recorded; `twill status` says why")
	case r.started && denied > r.earlier+r.recorded+inFlight:
		notes = append(notes, fmt.Sprintf("%d more denied packets are not in the counts, which a flood would outrun", denied-r.earlier-r.recorded))
	}
	return records, notes
}

// inFlight allows for the packets that the kernel has counted and not yet handed over.
const inFlight = 20
