package recorder

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"twill/internal/connections"
	"twill/internal/control"
	"twill/internal/linux/conntrack"
	"twill/internal/linux/sysctl"
	"twill/internal/subsystem/policy"
)

// Stream answers with one report or, for a Query that follows, with one each second
// whose counts are those since the last.
const Stream = control.Stream[connections.Query, connections.Report]("/connections")

const (
	reportEvery = time.Second
	// The limits on the flows in one report.
	maxFlows, maxSourceFlows = 16384, 2048
	// nameWait is how long a flow waits for a new pod's status to list its address.
	nameWait = 3 * time.Second
)

// An observer gathers connections for one asker.
type observer struct {
	*Recorder
	query connections.Query
	names *names
	// unnamed holds the records that wait for a pod's name.
	unnamed []record

	pendingMu sync.Mutex
	pending   *table
	notes     []string
}

func (o *observer) add(seen record) {
	o.pendingMu.Lock()
	defer o.pendingMu.Unlock()
	o.pending.add(seen)
}

func (o *observer) note(text string) {
	o.pendingMu.Lock()
	defer o.pendingMu.Unlock()
	if !slices.Contains(o.notes, text) {
		o.notes = append(o.notes, text)
	}
}

func (r *Recorder) observe(ctx context.Context, query connections.Query, send func(connections.Report) error) error {
	o := &observer{Recorder: r, query: query, pending: newTable(maxFlows, maxSourceFlows)}
	var err error
	if o.names, err = openNames(ctx, r.env, r.pods, query.Selectors); err != nil {
		return err
	}
	defer o.names.close()
	subnets := o.names.subnets
	track := func(entry conntrack.Entry) {
		if f := flowOfEntry(entry); concernsPod(f, subnets) {
			o.add(record{flow: f})
		}
	}

	if query.Follow {
		stop, err := o.follow(track)
		if err != nil {
			return err
		}
		defer stop()
	}
	if !query.Denied {
		if err := eachTracked(ctx, track); err != nil {
			return err
		}
	}
	o.names.awaitLists(ctx)
	if !query.Follow {
		history, notes := r.history()
		return send(connections.Merge(o.report(history, notes), o.flush(ctx, true)))
	}

	start, ticker := time.Now(), time.NewTicker(reportEvery)
	defer ticker.Stop()
	for {
		last := query.Duration > 0 && time.Since(start) >= query.Duration
		if err := send(o.flush(ctx, last)); err != nil || last {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		}
	}
}

// concernsPod reports whether a flow is unicast, and has a pod of this node at either end.
func concernsPod(f flow, subnets [2]netip.Prefix) bool {
	return !f.Destination.IsMulticast() && (isPodAddress(f.Source, subnets) || isPodAddress(f.Destination, subnets))
}

func eachTracked(ctx context.Context, visit func(conntrack.Entry)) error {
	conn, err := conntrack.Open()
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.Each(ctx, conntrack.Filter{}, func(entry conntrack.Entry) error { visit(entry); return nil })
}

// follow gathers new connections until stop is called.
func (o *observer) follow(track func(conntrack.Entry)) (stop func(), err error) {
	var reading sync.WaitGroup
	var events *conntrack.Events
	if !o.query.Denied {
		if events, err = conntrack.Subscribe(); err != nil {
			return nil, err
		}
		if on, err := sysctl.Proc.IsOn("net/netfilter/nf_conntrack_events"); !on && err == nil {
			o.note("new connections are missing, because net.netfilter.nf_conntrack_events is 0")
		}
		reading.Go(func() {
			for {
				if err := events.Read(track); errors.Is(err, conntrack.ErrLost) {
					o.note("some connections are missing, because they began faster than they could be read")
				} else if err != nil {
					return
				}
			}
		})
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	// What an audit lets through, conntrack reports too.
	if o.query.Denied || o.denied != connections.Audited {
		o.observers[o] = true
	}
	return func() {
		o.mu.Lock()
		delete(o.observers, o)
		o.mu.Unlock()
		if events != nil {
			_ = events.Close() // It only ends the reading.
			reading.Wait()
		}
	}, nil
}

// flush reports what has been gathered since the last call.
func (o *observer) flush(ctx context.Context, last bool) connections.Report {
	o.pendingMu.Lock()
	gathered, notes := o.pending, o.notes
	o.pending, o.notes = newTable(maxFlows, maxSourceFlows), nil
	o.pendingMu.Unlock()
	records, full := gathered.list()
	records, o.unnamed = append(records, o.unnamed...), nil

	o.names.update(ctx)
	records = slices.DeleteFunc(records, func(r record) bool {
		waits := !last && time.Since(r.first) < nameWait && (o.names.awaits(r.Source) || o.names.awaits(r.Destination))
		if waits {
			o.unnamed = append(o.unnamed, r)
		}
		return waits
	})
	return o.report(records, slices.Concat(notes, full, o.names.notes()))
}

func (o *observer) report(records []record, notes []string) connections.Report {
	report := connections.Report{Nodes: []string{o.names.node}, Notes: notes}
	for _, r := range records {
		if r.verdict == "" {
			o.decide(&r)
		}
		if c := r.describe(o.names); o.query.Matches(&c) {
			report.Connections = append(report.Connections, c)
		}
	}
	return report
}

// decide gives a tracked connection the verdict that policies have for it now.
func (o *observer) decide(r *record) {
	r.sourcePod, r.destinationPod = o.enforcer.Identify(r.Source), o.enforcer.Identify(r.Destination)
	var verdict policy.Verdict
	verdict, r.domain = o.enforcer.Decide(r.Connection)
	r.verdict = connections.Allowed
	for _, decision := range []policy.Decision{verdict.Egress, verdict.Ingress} {
		// With no policy to name, the denial is of an address whose pod has left since.
		if !decision.Allowed && len(decision.Policies) > 0 {
			r.verdict, r.policies, r.rules, r.reason = o.denied, nil, nil, decision.Reason
			r.cite(decision)
			return
		}
		r.cite(decision)
	}
	r.policies = slices.Compact(r.policies)
}

// cite adds the policies and the rule of a decision.
func (r *record) cite(decision policy.Decision) {
	for _, name := range decision.Policies {
		if decision.Tier != policy.NetworkPolicyTier.String() {
			name = decision.Tier + ":" + name
		}
		r.policies = append(r.policies, name)
	}
	if decision.Rule != "" {
		r.rules = append(r.rules, decision.Rule)
	}
}
