// Package hostfirewall is doctor's check for rules of other programs that refuse
// pod or tunnel traffic. In the agent it does nothing.
package hostfirewall

import (
	"context"

	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
	"twill/subnet"
)

const checkName = "firewall"

type hostFirewall struct{ subsystem.Base }

// New returns the subsystem.
func New() subsystem.Subsystem { return hostFirewall{} }

func (hostFirewall) Name() string { return "host firewall" }

func (hostFirewall) Start(subsystem.Env) (bool, error) { return true, nil }

func (hostFirewall) Sync(*model.Pass) error { return nil }

func (hostFirewall) Check(_ context.Context, node *subsystem.Examination) []status.Check {
	if len(node.Subnets) == 0 {
		return nil
	}
	return []status.Check{check(node)}
}

func check(n *subsystem.Examination) status.Check {
	node := model.Node{Networks: n.Networks}
	for _, own := range n.Subnets {
		node.Subnets[subnet.FamilyOf(own.Range.Addr())] = own.Range
	}
	for _, u := range n.Underlay {
		node.Underlay[u.Family] = u.Underlay
	}
	var sample subnet.Lease
	for _, peer := range n.Peers {
		if peer.State == status.Programmed {
			sample.Endpoints[peer.Family].Subnet = peer.Subnet
			sample.Endpoints[subnet.FamilyOf(peer.Address)].PublicIP = peer.Address
		}
	}
	conn, err := nft.Open()
	if err != nil {
		return status.Failed(checkName, "%v", err)
	}
	defer conn.Close()
	obstacles, err := findObstacles(conn, node, n.Tunnels, sample)
	result := summarize("no other program's rule refuses pod or tunnel traffic", obstacles)
	if err != nil {
		return status.Checked(checkName, "", append(result.Faults, "part of the firewall could not be read: "+err.Error())...)
	}
	return result
}

// summarize makes a fault of each obstacle that is certain.
func summarize(found string, obstacles []Obstacle) status.Check {
	var faults []string
	for _, obstacle := range obstacles {
		if obstacle.DependsOn == "" {
			faults = append(faults, obstacle.String())
		}
	}
	if len(faults) == 0 && len(obstacles) > 0 {
		return status.Undecided(checkName, "%s", obstacles[0])
	}
	return status.Checked(checkName, found, faults...)
}
