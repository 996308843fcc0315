// Package enforcer keeps a node's NetworkPolicy rules in step with the API
// server and with the node's pods. Whatever it doesn't know yet stays closed.
//
// Tenants control the size of its work, so all of that runs as one job, beside
// the agent's loop.
package enforcer

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"twill/internal/atomicfile"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/domains"
	"twill/internal/subsystem/policy/guard"
	"twill/internal/subsystem/policy/recorder"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// A State is what the kernel's rules stand for.
type State string

// The states.
const (
	// Starting leaves the kernel as an earlier agent did.
	Starting State = "starting"
	// Closed isolates every pod that is not known to be open, because rules are due but not known yet.
	Closed State = "closed"
	// Idle has no rules, because the cluster has no policies.
	Idle State = "idle"
	// Active has the rules of the cluster's policies.
	Active State = "active"
	// Stale is how Idle and Active are reported while a watch may have missed something.
	Stale State = "stale"
)

// hasRules reports whether this agent has rules in the kernel.
func (s State) hasRules() bool { return s == Active || s == Closed }

// The journal's subjects, for what leaves the node ready.
const (
	watchSubject   = "policy watch"
	auditSubject   = "policy audit"
	bridgeSubject  = "policy bridge"
	portSubject    = "policy ports"
	guardSubject   = "policy guard"
	versionSubject = "policy guard version"
	drainSubject   = "policy connections"
)

// A node is what the enforcer needs of a pass.
type node struct {
	name    string
	subnets [2]netip.Prefix
	// networks holds every pod network, and podNetworks those with nothing but pods.
	networks, podNetworks subnet.Networks
	host                  *kernel.Host
	endpoints             func() (*model.Endpoints, error)
	rereadEndpoints       func()
}

// An enforcer is the job's state.
type enforcer struct {
	subsystem.Env
	// audit counts what would be dropped, and drops nothing.
	audit bool
	// nodeOpen lets every pod reach its own node.
	nodeOpen bool
	// wake asks for another sync.
	wake func()

	watches  watches
	drain    *drain
	tables   *ruleset.Tables
	domains  *domains.Subsystem
	guard    *guard.Guard
	recorder *recorder.Recorder
	saved    saved

	state State
	node  node
	// cluster is all that has been applied, and complete says that it has every list.
	cluster  *policy.Cluster
	complete bool
	// policiesListed says that it has had a list of policies that was not stale.
	policiesListed bool
	// localPods holds, by key, those of its pods that concern this node.
	localPods map[string]*policy.Pod
	// fallback stands in for it while the node is closed, and identifies only the last agent's open pods.
	fallback *policy.Cluster
	// openPods is what this agent has saved of those, as of savedPlan.
	openPods  []openPod
	savedPlan *policy.Plan

	endpoints   *model.Endpoints
	identities  identities
	bridges     lockedBridges
	attachments []policy.Attachment
	// hidden holds the pods whose ports cannot be told apart.
	hidden []*policy.Pod
	// unfiltered says why a pod's traffic bypasses the rules.
	unfiltered error
	plan       *policy.Plan
	// faults holds the problems that were reported of its policies.
	faults map[string]error
	// guardedPlan is the last that the guard was given.
	guardedPlan *policy.Plan
	// The last versions of the rules for which followVersion has set each of its timers.
	guardedVersion, outdatedVersion ruleset.Version
	// Dirty flags: reidentify implies recompile.
	reidentify, recompile bool
}

func newEnforcer(env subsystem.Env, names *domains.Subsystem, audit bool, wake func()) *enforcer {
	tables := ruleset.NewTables(env.Nftables, env.Journal, audit)
	tables.SetResolved(names.Elements)
	return &enforcer{
		Env: env, audit: audit, wake: wake, drain: newDrain(env.Jobs.New(), wake),
		tables: tables, domains: names,
		guard: guard.New(env.Jobs.New(), env.BPFDir),
		saved: loadSaved(env.StateDir), state: Starting, bridges: lockedBridges{},
		cluster: policy.NewCluster(), localPods: map[string]*policy.Pod{},
	}
}

// sync brings the kernel up to date. Rules change only on complete knowledge, so
// a restart or an outage neither opens nor closes anything.
func (e *enforcer) sync(n node) error {
	e.reidentify = e.reidentify || n.name != e.node.name || n.subnets != e.node.subnets || !slices.Equal(n.podNetworks, e.node.podNetworks) ||
		n.host != e.node.host || e.unfiltered != nil
	e.node = n
	e.applyUpdates()
	stale := e.watches.stale()
	e.Journal.Report(watchSubject, stale)

	switch {
	case e.policiesListed && e.cluster.Policies() == 0:
		return e.removeRules()
	case e.complete:
		return e.enforce()
	case e.state == Starting || e.state == Closed:
		return cmp.Or(e.awaitLists(), notListed(stale))
	case stale != nil:
		return cmp.Or(e.tables.Commit(), notListed(stale))
	default:
		// A first policy has come. It takes effect once its pods are listed.
		return e.tables.Commit()
	}
}

func notListed(cause error) error {
	err := fmt.Errorf("%w for the first complete list of policies, pods and namespaces", journal.ErrWaiting)
	if cause != nil {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}

// applyUpdates moves what the watches have received into the cluster.
func (e *enforcer) applyUpdates() {
	w := &e.watches
	w.receive()
	// A list that is behind may lack a policy, or have a label that a pod has lost.
	// So nothing changes until every watch that the rules rest on is current.
	if !w.policiesListed() || w.policiesStale() != nil || e.complete && w.stale() != nil {
		return
	}
	e.policiesListed = true
	for key, value := range w.policies.take() {
		namespace, name, _ := strings.Cut(key, "/")
		e.cluster.SetPolicy(namespace, name, value)
		e.recompile = e.recompile || e.hasPodsOf(namespace)
	}
	e.applyClusterPolicies()
	if e.cluster.Policies() > 0 {
		w.pods.open(podKind, e.Watches, e.wake)
		w.namespaces.open(namespaceKind, e.Watches, e.wake)
	} else if w.pods.subscription != nil {
		w.pods.close()
		w.namespaces.close()
		e.cluster, e.complete = policy.NewCluster(), false
		clear(e.localPods)
	}
	if !w.listed() || w.stale() != nil {
		return
	}
	if !e.complete {
		e.complete, e.reidentify = true, true
		e.node.rereadEndpoints()
	}
	for name, value := range w.namespaces.take() {
		e.cluster.SetNamespace(name, value)
		// A ClusterNetworkPolicy selects pods by the labels of their namespace.
		e.recompile = e.recompile || e.hasPodsOf(name)
	}
	for key, value := range w.pods.take() {
		namespace, name, _ := strings.Cut(key, "/")
		old := e.cluster.SetPod(namespace, name, value)
		if delete(e.localPods, key); e.concernsNode(value) {
			e.localPods[key] = value
		}
		if e.localPods[key] != nil || e.concernsNode(old) {
			// A pod's status is the only sign that another plugin has given it an address.
			e.node.rereadEndpoints()
			e.reidentify = true
		}
	}
}

func (e *enforcer) hasPodsOf(namespace string) bool {
	return slices.ContainsFunc(e.attachments, func(a policy.Attachment) bool { return a.Pod.Namespace == namespace })
}

// concernsNode reports whether a pod is on this node, or lists one of its addresses.
func (e *enforcer) concernsNode(pod *policy.Pod) bool {
	return pod != nil && (pod.Node == e.node.name || slices.ContainsFunc(pod.Addresses, e.node.isLocal) ||
		slices.ContainsFunc(e.attachments, func(a policy.Attachment) bool { return pod.Is(a.Pod) }))
}

// removeRules removes the rules, and forgets all that they needed.
func (e *enforcer) removeRules() error {
	if e.state != Idle {
		if err := cmp.Or(e.guard.Stop(), e.domains.Follow(e.cluster, &policy.Plan{})); err != nil {
			return err
		}
		e.Journal.Report(bridgeSubject, unlockBridges(e.Nftables))
		e.Journal.Report(auditSubject, nil)
		e.reportFaults(nil)
		e.Journal.Report(portSubject, nil)
		e.recorder.Stop()
		if err := atomicfile.Remove(filepath.Join(e.StateDir, openPodsFile)); err != nil {
			return err
		}
		e.tables.Clear()
		e.state, e.identities, e.bridges = Idle, identities{}, lockedBridges{}
		e.endpoints, e.attachments, e.hidden, e.unfiltered, e.plan, e.openPods = nil, nil, nil, nil, nil, nil
	}
	return cmp.Or(e.tables.Commit(), e.saved.save(e.StateDir, false))
}

func (e *enforcer) enforce() error {
	if err := e.findAttachments(e.cluster); err != nil {
		// The rules in force still follow other nodes' pods, and are still repaired.
		if e.state != Active {
			return err
		}
		return cmp.Or(e.installGuarded(e.cluster), err)
	}
	e.state = Active
	err := cmp.Or(e.installGuarded(e.cluster), e.saved.save(e.StateDir, true), e.saveOpenPods())
	if e.audit {
		// An audit promises no isolation, so the node stays ready.
		e.Journal.Report(auditSubject, e.unfiltered)
		return err
	}
	return cmp.Or(err, e.unfiltered)
}

// awaitLists covers the time before the first lists. Rules that an earlier agent
// left stay. Where there are none, the node closes if it last knew of policies,
// or if it never knew and has no pod that this would cut off.
func (e *enforcer) awaitLists() error {
	if e.state == Starting {
		if e.saved.known() && !e.saved.Policies {
			return nil
		}
		if inherited, err := e.Nftables.Exists(ruleset.InetTable); inherited || err != nil {
			return err
		}
		ports, err := e.node.endpoints()
		if err != nil {
			return err
		}
		e.fallback = e.loadOpenPods(ports.List)
	}
	if err := e.findAttachments(e.fallback); err != nil {
		return err
	}
	if e.state == Starting && !e.saved.known() && len(e.attachments) > 0 {
		return nil
	}
	e.state = Closed
	return e.installGuarded(e.fallback)
}

// findAttachments works out whose each port is, if that may have changed.
func (e *enforcer) findAttachments(cluster *policy.Cluster) error {
	table, err := e.node.endpoints()
	if err != nil || table == e.endpoints && !e.reidentify {
		return err
	}
	ports := e.node.confine(table.List)
	portless := e.portless(ports)
	e.unfiltered = e.node.findUnfiltered(portless)
	e.hidden, err = e.node.pairHidden(ports, table.List, portless)
	e.Journal.Report(portSubject, err)
	e.Journal.Report(bridgeSubject, e.bridges.lock(ports))
	attachments, departed := e.identities.update(ports, cluster, e.node.name)
	if e.state == Starting {
		if departed, err = ruleset.ReadDeparted(e.Nftables, e.node.subnets, attachments); err != nil {
			return fmt.Errorf("read the rules of the last agent: %w", err)
		}
	}
	e.drain.add(departed)
	e.node.addRouted(attachments)
	e.endpoints, e.attachments, e.reidentify, e.recompile = table, attachments, false, true
	return nil
}
