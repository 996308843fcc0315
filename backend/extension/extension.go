// Package extension leaves forwarding to the operator's shell commands: two
// when the agent starts, and one as each peer comes or goes. They run off the
// agent's loop.
package extension

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"path/filepath"
	"sync"

	"twill/backend"
	"twill/backend/alloc"
	"twill/internal/journal"
	"twill/internal/model"
	"twill/subnet"
)

// RecordsDir is in the state folder.
const RecordsDir = "extension"

var errStarting = fmt.Errorf("%w for Backend.PreStartupCommand to finish", journal.ErrWaiting)

type extension struct {
	preStartup, postStartup, add, remove command

	journal *journal.Journal
	records records
	// news tells Run that Sync has left it work.
	news chan struct{}
	// accepted holds each peer's accepted families. Only Sync touches it.
	accepted map[string][2]*subnet.Lease

	mu sync.Mutex
	// data is what PreStartupCommand printed, unless preErr says why not.
	data   string
	preErr error
	// wanted is the node as it is, and configured as PostStartupCommand last saw it.
	wanted, configured subject
	postErr            error
	networks           subnet.Networks
	listed             bool
	// peers is keyed by subnet, so that when one changes hands its removal comes before its addition.
	peers map[netip.Prefix]*peer
	// due holds the peers to look at, and untried those still waiting for their first command.
	due, untried map[netip.Prefix]bool
	// converged says that every peer known at the start has had its command.
	converged bool
}

// New reads the backend's options.
func New(options *subnet.Keys, env backend.Env) backend.Backend {
	e := &extension{
		preStartup:  readCommand(options, "PreStartupCommand"),
		postStartup: readCommand(options, "PostStartupCommand"),
		add:         readCommand(options, "SubnetAddCommand"),
		remove:      readCommand(options, "SubnetRemoveCommand"),
		journal:     env.Journal,
		records:     records{dir: filepath.Join(env.StateDir, RecordsDir)},
		news:        make(chan struct{}, 1),
		accepted:    map[string][2]*subnet.Lease{},
		peers:       map[netip.Prefix]*peer{},
		due:         map[netip.Prefix]bool{},
		untried:     map[netip.Prefix]bool{},
	}
	options.Ignore("ShutdownCommand") // It is in Flannel's examples, and Flannel never runs it.
	if e.preStartup.script != "" {
		e.preErr = errStarting
	}
	return e
}

func (e *extension) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.preErr != nil {
		return model.NodePlan{}, e.preErr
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

func (e *extension) Sync(pass *model.Pass) (backend.Learned, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if pass.Replanned || len(pass.Changed) > 0 || pass.Listed != e.listed {
		e.networks, e.listed = pass.Node.Networks, pass.Listed
		e.wanted = subject{Subnets: pass.Node.Subnets}
		for family, underlay := range pass.Node.Underlay {
			e.wanted.PublicIPs[family] = underlay.Public
		}
		e.follow(pass.Changed)
		select {
		case e.news <- struct{}{}:
		default:
		}
	}
	e.converged = e.converged || e.listed && e.configured == e.wanted && len(e.untried) == 0
	return backend.Learned{Incomplete: !e.converged}, e.postErr
}

// follow turns changes, which come by family, into one subject for each peer.
func (e *extension) follow(changes []model.PeerChange) {
	// Departures come first, because a subnet may move from one lease to another.
	for _, change := range changes {
		if before, found := describe(e.accepted[change.Name]); found {
			e.want(before.key(), change.Name, subject{})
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

func (e *extension) Run(ctx context.Context, wake func()) error {
	e.recallPeers()
	// Whatever the commands have done stays when the agent stops.
	if e.runPreStartup(ctx, wake) != nil {
		return nil //nolint:nilerr // It fails only when ctx has ended.
	}
	pool := newPool(wake)
	defer pool.running.Wait()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-e.news:
		}
		if e.runPostStartup(ctx, wake) == nil {
			e.startWorkers(ctx, pool)
		}
	}
}
