// Package extension leaves forwarding to the operator's shell commands: two
// when the agent starts, and one as each peer comes or goes. They run as the
// agent's jobs.
package extension

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/backend/alloc"
	"twill/internal/backoff"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// recordsDir is in the state folder.
const recordsDir = "extension"

var errStarting = fmt.Errorf("%w for Backend.PreStartupCommand to finish", journal.ErrWaiting)

type extension struct {
	subsystem.Base
	preStartup, postStartup, add, remove command

	env     subsystem.Env
	records records
	// slots bounds the commands that run at once.
	slots chan struct{}

	preJob, postJob *job.Job
	// data is what PreStartupCommand printed. It is preJob's until that succeeds.
	data string
	// node is the subject of the latest PostStartupCommand.
	node subject

	// accepted holds each peer's accepted families, by name.
	accepted map[string][2]*subnet.Lease
	// peers is keyed by subnet, so that when one changes hands its removal comes before its addition.
	peers map[netip.Prefix]*peer
	// due holds the peers that may need a command, and active those whose job is busy.
	due, active map[netip.Prefix]*peer
	// converged says that every peer known at the start has had its command, and allTried
	// that every present one has.
	converged, allTried bool
}

// New reads the backend's options.
func New(options *subnet.Keys) backend.Backend { return newExtension(options) }

func newExtension(options *subnet.Keys) *extension {
	options.Ignore("ShutdownCommand") // It is in Flannel's examples, and Flannel never runs it.
	return &extension{
		preStartup:  readCommand(options, "PreStartupCommand"),
		postStartup: readCommand(options, "PostStartupCommand"),
		add:         readCommand(options, "SubnetAddCommand"),
		remove:      readCommand(options, "SubnetRemoveCommand"),
		slots:       make(chan struct{}, maxRunning),
		accepted:    map[string][2]*subnet.Lease{},
		peers:       map[netip.Prefix]*peer{},
		due:         map[netip.Prefix]*peer{},
		active:      map[netip.Prefix]*peer{},
	}
}

func (e *extension) commands() []*command {
	return []*command{&e.preStartup, &e.postStartup, &e.add, &e.remove}
}

func (*extension) Name() string { return "extension" }

// Start reads what an earlier agent added, to remove the peers that have left
// since. It also starts PreStartupCommand, whose output the plan needs.
func (e *extension) Start(env subsystem.Env) (bool, error) {
	e.env, e.records = env, records{dir: filepath.Join(env.StateDir, recordsDir)}
	// Flannel's root is writable, and its examples keep files in the working directory.
	if errors.Is(unix.Access(".", unix.W_OK), unix.EROFS) {
		for _, c := range e.commands() {
			c.dir = filepath.Join(e.records.dir, "work")
		}
	}
	e.preJob, e.postJob = e.newJob(), e.newJob()
	saved, err := e.records.load()
	env.Journal.Report(recordsSubject, err)
	for _, r := range saved {
		e.want(r.Peer.key(), r.Name, subject{}).added = r.Peer
	}
	if e.preStartup.script != "" {
		e.preJob.Submit(e.runPreStartup)
	}
	return true, nil
}

func (e *extension) newJob() *job.Job {
	j := e.env.Jobs.New()
	j.Backoff = backoff.Backoff{Min: 500 * time.Millisecond, Max: 30 * time.Second}
	return j
}

func (e *extension) runPreStartup(ctx context.Context) error {
	printed, err := e.preStartup.run(ctx, nil, subject{})
	if err != nil {
		return err
	}
	if printed.truncated {
		return fmt.Errorf("Backend.PreStartupCommand printed more than %d bytes; print only what peers need", maxOutput)
	}
	e.data = printed.String()
	return nil
}

func (e *extension) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	if e.preJob.Busy() {
		return model.NodePlan{}, cmp.Or(e.preJob.Err(), errStarting)
	}
	plan, err := alloc.Plan(node)
	if e.preStartup.script != "" {
		text, _ := json.Marshal(e.data) // A string always marshals.
		plan.Data[node.Families()[0]] = string(text)
	}
	return plan, err
}

func (*extension) PlanPeer(_ model.Node, peer subnet.Lease, _ subnet.Family) (model.PeerPlan, error) {
	_, err := leaseData(peer)
	return model.PeerPlan{}, err
}

// leaseData returns what a peer's PreStartupCommand printed.
func leaseData(lease subnet.Lease) (string, error) {
	var data string
	for _, endpoint := range lease.Endpoints {
		if data == "" && endpoint.Data != "" && json.Unmarshal([]byte(endpoint.Data), &data) != nil {
			return "", fmt.Errorf("its backend data %.80q is not a command's output; restart its agent to publish it again", endpoint.Data)
		}
	}
	return data, nil
}

func (e *extension) Sync(pass *model.Pass) error {
	e.updatePeers(pass.Changed)
	node := subject{Subnets: pass.Node.Subnets}
	for family, underlay := range pass.Node.Underlay {
		node.PublicIPs[family] = underlay.Public
	}
	if networks := pass.Node.Networks; node != e.node && e.postStartup.script != "" {
		e.node = node
		e.postJob.Submit(func(ctx context.Context) error {
			_, err := e.postStartup.run(ctx, networks, node)
			return err
		})
		// The command may make its device anew, without the peers.
		for key, p := range e.peers {
			p.submitted, e.due[key] = nil, p
		}
	}
	if e.postJob.Busy() {
		return e.postJob.Err()
	}
	e.submitDue(pass)
	e.allTried = e.collectFinished()
	e.converged = e.converged || pass.Listed && e.allTried
	return nil
}

// Learned has no routes, since the commands write their own, but holds back
// readiness until they have. In a change of backend that also keeps a peer's old route.
func (e *extension) Learned(pass *model.Pass) backend.Learned {
	return backend.Learned{Incomplete: !e.converged || pass.Plan.Changing && !e.allTried}
}

// Remove removes the records and the working directory. What else the commands made is unknown, and stays.
func (*extension) Remove(_ context.Context, removal *subsystem.Removal) error {
	removal.Files(filepath.Join(removal.StateDir, recordsDir))
	return nil
}

// updatePeers turns changes, which come by family, into one subject for each peer.
func (e *extension) updatePeers(changes []model.PeerChange) {
	// Departures come first, because a subnet may move from one lease to another.
	for _, change := range changes {
		if before, found := describe(e.accepted[change.Name]); found {
			p := e.want(before.key(), change.Name, subject{})
			p.rerouted = change.Rerouted
		}
	}
	for _, change := range changes {
		leases := e.accepted[change.Name]
		if leases[change.Family] = nil; change.New != nil {
			leases[change.Family] = change.New.Lease
		}
		e.accepted[change.Name] = leases
	}
	for _, change := range changes {
		if after, found := describe(e.accepted[change.Name]); found {
			e.want(after.key(), change.Name, after)
		} else {
			delete(e.accepted, change.Name)
		}
	}
}

// describe returns the subject for a peer's accepted families, if it has any.
func describe(leases [2]*subnet.Lease) (s subject, found bool) {
	for family, lease := range leases {
		if lease == nil {
			continue
		}
		s.Subnets[family] = lease.Endpoints[family].Subnet
		s.PublicIPs = [2]netip.Addr{lease.Endpoints[subnet.IPv4].PublicIP, lease.Endpoints[subnet.IPv6].PublicIP}
		s.Data, _ = leaseData(*lease) // PlanPeer has checked it.
		found = true
	}
	return s, found
}
