package agent

import (
	"cmp"
	"context"
	"encoding/json"

	"twill/internal/model"
	"twill/internal/status"
	"twill/subnet"
)

// status gives the agent's account of the node. Any goroutine may call it.
func (a *Agent) status(ctx context.Context, request status.Request) (s status.Status, reports []status.Report, err error) {
	s = status.Status{Version: a.options.Version, Store: status.Etcd, Sections: map[string]json.RawMessage{}}
	if a.options.Kubernetes != nil {
		s.Store = status.Kubernetes
	}
	gone := a.inspect(ctx, func(*model.Pass) {
		a.describeNode(&s)
		if request.Peers {
			a.describePeers(&s)
		}
		reports, err = a.backends.Status()
		for _, part := range a.subsystems {
			report, failure := part.Status()
			reports, err = append(reports, report), cmp.Or(err, failure)
		}
	})
	for _, report := range reports {
		if s.Rows = append(s.Rows, report.Rows...); report.Key != "" {
			s.Sections[report.Key] = report.Details
		}
	}
	status.SortPeers(s.Peers)
	for i, own := range s.Subnets {
		s.Subnets[i] = status.SubnetOf(own.Range)
	}
	return s, reports, cmp.Or(gone, err)
}

// describeNode costs the same in a cluster of any size, as long as it is healthy.
func (a *Agent) describeNode(s *status.Status) {
	if err := a.health.ready(); err != nil {
		s.Unready = err.Error()
	}
	s.Node, s.Problems, s.ProblemsRaised = a.view.Own.Name, a.journal.Problems(), a.journal.Raised()
	s.Repairs, s.RepairTotals = a.journal.Repairs()
	s.WindowsPeers = len(a.windowsPeers)
	s.PeerCounts = map[status.PeerState]int{
		status.Programmed: len(a.pass.Peers) - len(a.refused), status.Pending: len(a.refused), status.Skipped: len(a.peers.Skipped()),
	}
	if a.pass.Config == nil {
		return
	}
	node, plan := a.pass.Node, a.pass.Plan
	s.Networks, s.Backend, s.MTU, s.Tunnels = node.Networks, a.backends.Type(), plan.MTU, plan.Tunnels
	s.ReceiveMTU = plan.ReceiveMTU
	for _, family := range subnet.Families {
		if node.Networks.Has(family) {
			s.Subnets = append(s.Subnets, status.Subnet{Range: node.Subnets[family]})
		}
		if a.planner.claim.Endpoints[family].PublicIP.IsValid() {
			s.Underlay = append(s.Underlay, status.Underlay{Family: family, Underlay: node.Underlay[family]})
		}
	}
}

func (a *Agent) describePeers(s *status.Status) {
	clear(s.PeerCounts)
	add := func(key model.PeerKey, lease *subnet.Lease, state status.PeerState, problem error) {
		endpoint := lease.Endpoints[key.Family]
		peer := status.Peer{Name: key.Name, Family: key.Family, Subnet: endpoint.Subnet, Address: endpoint.PublicIP, State: state, Windows: lease.Windows}
		if !peer.Address.IsValid() { // The other family's tunnel carries this one.
			peer.Address = lease.Endpoints[1-key.Family].PublicIP
		}
		if problem != nil {
			peer.Problem = problem.Error()
		}
		s.Peers = append(s.Peers, peer)
		s.PeerCounts[state]++
	}
	for key, peer := range a.pass.Peers {
		if err := a.kernel.Check(peer.Plan.Entries); err != nil {
			add(key, peer.Lease, status.Pending, err)
		} else {
			add(key, peer.Lease, status.Programmed, nil)
		}
	}
	for key, err := range a.peers.Skipped() {
		add(key, a.peers.Leases()[key.Name], status.Skipped, err)
	}
}
