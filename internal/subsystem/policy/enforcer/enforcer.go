// Package enforcer keeps a node's NetworkPolicy rules in step with the API
// server and with the node's pods. Whatever it doesn't know yet stays closed.
package enforcer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"twill/internal/cnistate"
	"twill/internal/journal"
	"twill/internal/kubeapi"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// Options is what an Enforcer needs.
type Options struct {
	Client   *kubeapi.Client
	Nftables *nft.Conn
	Journal  *journal.Journal
	// StateDir outlives a reboot.
	StateDir string
	// Audit counts what would be dropped, and drops nothing.
	Audit bool
}

// auditSubject is the journal's word for pods that an audit cannot see.
const auditSubject = "policy audit"

// A State is what the kernel's rules stand for.
type State string

// The states.
const (
	// Starting leaves the kernel as an earlier agent did.
	Starting State = "starting"
	// Closed isolates every pod, because rules are due but not known yet.
	Closed State = "closed"
	// Idle has no rules, because the cluster has no policies.
	Idle State = "idle"
	// Active has the rules of the cluster's policies.
	Active State = "active"
)

// An Enforcer is a stage of the agent. All but Run belongs to the loop's goroutine.
type Enforcer struct {
	Options
	feed   feed
	drain  *drain
	tables *ruleset.Tables
	memory memory

	state State
	// cluster is all that has arrived, and complete says that nothing is missing from it.
	cluster  *policy.Cluster
	complete bool
	// blank stands in for it while the node is closed, and judges nobody.
	blank *policy.Cluster
	node  model.Node

	ports       []port
	census      census
	bridges     guardedBridges
	attachments []policy.Attachment
	// portTrouble says why a pod has no port, as of the last reading.
	portTrouble error
	plan        *policy.Plan
	// What the next pass must do again. Each brings the next with it.
	reread, recount, recompile bool
}

// New returns an Enforcer that has not touched the kernel.
func New(options Options) *Enforcer {
	return &Enforcer{
		Options: options, feed: feed{client: options.Client}, drain: newDrain(),
		tables: ruleset.NewTables(options.Nftables, options.Journal, options.Audit),
		memory: recall(options.StateDir), state: Starting, bridges: guardedBridges{},
		cluster: policy.NewCluster(), blank: policy.NewCluster(),
	}
}

// Run watches until ctx ends, and calls wake when Sync has work.
func (e *Enforcer) Run(ctx context.Context, wake func()) error {
	var running sync.WaitGroup
	running.Go(func() { e.drain.run(ctx, wake) })
	e.feed.run(ctx, wake)
	running.Wait()
	return nil
}

// Filtering reports whether the Enforcer has rules in the kernel.
func (e *Enforcer) Filtering() bool { return e.state == Active || e.state == Closed }

// Sync brings the kernel up to date. Rules change only on complete knowledge, so
// a restart or an outage neither opens nor closes anything.
func (e *Enforcer) Sync(pass *model.Pass) error {
	news := e.feed.take()
	e.absorb(&news, pass.Node)
	e.reread = e.reread || pass.Tick && e.portTrouble != nil
	e.Journal.Report("policy watch", news.trouble())

	switch {
	case news.policies.Listed && e.cluster.Policies() == 0:
		return e.rest()
	case e.complete:
		return e.enforce()
	case e.state == Starting || e.state == Closed:
		return cmp.Or(e.await(pass.Tick), notListed(news.trouble()))
	case news.trouble() != nil:
		return cmp.Or(e.tables.Commit(), notListed(news.trouble()))
	default:
		// A first policy has come. It takes effect once its pods are listed.
		return e.tables.Commit()
	}
}

func notListed(trouble error) error {
	err := fmt.Errorf("%w for the first complete list of policies, pods and namespaces", journal.ErrWaiting)
	if trouble != nil {
		return fmt.Errorf("%w: %w", err, trouble)
	}
	return err
}

func (e *Enforcer) absorb(news *news, node model.Node) {
	if news.restarted {
		e.cluster, e.reread = policy.NewCluster(), true
	}
	if news.portsChanged || node.Subnets != e.node.Subnets || node.Name != e.node.Name || news.complete() != e.complete {
		e.reread = true
	}
	e.node, e.complete = node, news.complete()

	for _, record := range news.arrivals {
		e.admit(record)
	}
	for key, value := range news.policies.Changed {
		namespace, name, _ := strings.Cut(key, "/")
		e.cluster.SetPolicy(namespace, name, value)
		e.recompile = e.recompile || e.hosts(namespace)
	}
	for name, value := range news.namespaces.Changed {
		e.cluster.SetNamespace(name, value)
	}
	for key, value := range news.pods.Changed {
		namespace, name, _ := strings.Cut(key, "/")
		e.notice(e.cluster.SetPod(namespace, name, value))
		e.notice(value)
	}
	drained, err := e.drain.poll()
	e.recompile = e.recompile || drained
	e.Journal.Report("policy connections", err)
}

// hosts reports whether the node has a pod of a namespace.
func (e *Enforcer) hosts(namespace string) bool {
	return slices.ContainsFunc(e.attachments, func(a policy.Attachment) bool { return a.Pod.Namespace == namespace })
}

func (e *Enforcer) subnets() subnet.Networks {
	return slices.DeleteFunc(slices.Clone(e.node.Subnets[:]), func(p netip.Prefix) bool { return !p.IsValid() })
}

// admit adds one port to the others. Reading them all is most of what a new pod would wait for.
func (e *Enforcer) admit(record cnistate.Attachment) {
	arrived, err := readArrival(record, e.subnets())
	if err != nil {
		e.reread = true
		return
	}
	e.ports = append(slices.DeleteFunc(e.ports, func(p port) bool { return p.Port == arrived.Port }), arrived)
	e.recount = true
}

// notice notes what a pod, as it was or as it is, bears on. Its status is the
// only sign that another plugin has attached it, or detached it.
func (e *Enforcer) notice(pod *policy.Pod) {
	if pod == nil || e.reread {
		return
	}
	var recorded []netip.Addr
	for _, p := range e.ports {
		if pod.Is(p.Pod) {
			recorded, e.recount = append(recorded, p.Addresses...), true
		}
	}
	e.reread = slices.ContainsFunc(pod.Addresses, func(addr netip.Addr) bool { return e.cluster.IsLocal(addr) && !slices.Contains(recorded, addr) })
}

// rest removes the rules, and forgets all that they needed.
func (e *Enforcer) rest() error {
	if e.state != Idle {
		e.Journal.Report(bridgeSubject, unguard(e.Nftables))
		e.Journal.Report(auditSubject, nil)
		e.tables.Clear()
		e.portTrouble = nil
		e.state, e.ports, e.census, e.bridges, e.attachments, e.plan = Idle, nil, census{}, guardedBridges{}, nil, nil
	}
	return cmp.Or(e.tables.Commit(), e.memory.remember(e.StateDir, false))
}

func (e *Enforcer) enforce() error {
	if err := e.countPorts(e.cluster); err != nil {
		// The rules in force still follow other nodes' pods, and are still repaired.
		if e.state != Active {
			return err
		}
		return cmp.Or(e.install(e.cluster), err)
	}
	e.state = Active
	return cmp.Or(e.install(e.cluster), e.memory.remember(e.StateDir, true), e.unfiltered())
}

// unfiltered returns why some pods are past the rules. An audit promises no
// isolation, so there that is a problem which leaves the node ready.
func (e *Enforcer) unfiltered() error {
	if !e.Audit {
		return e.portTrouble
	}
	e.Journal.Report(auditSubject, e.portTrouble)
	return nil
}

// await covers the time before the first lists. Rules that an earlier agent left
// stay. Where there are none, the node closes if it last knew of policies, or if
// it never knew and has no pod that this would cut off.
func (e *Enforcer) await(tick bool) error {
	if e.state == Starting {
		if e.memory.known() && !e.memory.Policies || !tick && !e.reread {
			return nil
		}
		if inherited, err := e.Nftables.Exists(ruleset.InetTable); inherited || err != nil {
			return err
		}
	}
	// Records go unwatched until policies are listed, so each heartbeat looks.
	e.reread = e.reread || tick
	if err := e.countPorts(e.blank); err != nil {
		return err
	}
	if e.state == Starting && !e.memory.known() && len(e.attachments) > 0 {
		return nil
	}
	e.state = Closed
	return e.install(e.blank)
}

// countPorts finds the node's attachments again, if they may have changed.
func (e *Enforcer) countPorts(cluster *policy.Cluster) (err error) {
	if e.reread {
		ports, err := readPorts(e.subnets())
		if err != nil && !errors.Is(err, errNoBridge) {
			return err
		}
		e.ports, e.reread, e.recount = ports, false, true
		e.portTrouble = cmp.Or(err, findBypass(ports, e.subnets(), cluster))
	}
	if !e.recount {
		return nil
	}
	e.Journal.Report(bridgeSubject, e.bridges.guard(e.ports))
	attachments, departed := e.census.count(e.ports, cluster, e.node.Name)
	if e.state == Starting {
		if departed, err = ruleset.ReadDeparted(e.Nftables, e.node.Subnets, attachments); err != nil {
			return fmt.Errorf("read the rules of the last agent: %w", err)
		}
	}
	e.drain.add(departed)
	e.attachments, e.recount, e.recompile = attachments, false, true
	return nil
}

func (e *Enforcer) install(cluster *policy.Cluster) error {
	if e.recompile {
		for i := range e.attachments {
			e.attachments[i].Draining = slices.ContainsFunc(e.attachments[i].Addresses, e.drain.holds)
		}
		e.plan, e.recompile = policy.Compile(cluster, e.node.Subnets, e.attachments), false
		cluster.SetLocal(e.plan)
		// Once the addresses are isolated, no new entry can follow those that go.
		defer e.drain.start()
	}
	e.tables.Describe(cluster, e.plan)
	return e.tables.Commit()
}
