package agent

import (
	"twill/internal/model"
	"twill/internal/underlay"
	"twill/subnet"
)

// peersAsked is how many peers' addresses stand for them all.
const peersAsked = 16

// chooseUnderlay gathers the clues, and remembers where the node was found first.
func (a *Agent) chooseUnderlay(config *subnet.Config, previous subnet.Lease) ([2]underlay.Choice, error) {
	clues := underlay.Clues{Networks: config.Networks, Preferred: a.view.Preferred, Home: a.planner.home, Internal: a.view.Internal, Peers: a.peers.SampleAddresses(peersAsked)}
	if previous.Runs("") == "" {
		previous = a.leases.Lease(previous.Name)
	}
	for _, family := range subnet.Families {
		clues.Published[family] = previous.Endpoints[family].PublicIP
	}
	choices, err := underlay.Choose(a.kernel.Host(), a.kernel.RouteTo, a.options.Underlay, clues)
	for family, choice := range choices {
		home, published := &a.planner.home[family], clues.Published[family]
		switch {
		case home.Valid() || err != nil:
		case published.IsValid() && published != choice.Public:
			home.Address = published // Its interface may be slow to come up.
		default:
			*home = choice.Underlay
		}
	}
	return choices, err
}

// noteUnderlay says which interface the node uses and why, when that changes.
func (a *Agent) noteUnderlay(node model.Node, choices [2]underlay.Choice) {
	for family, choice := range choices {
		// Later plans find the same underlay for no better reason than that it is in use.
		if choice.Underlay == a.planner.chosen[family].Underlay {
			choice = a.planner.chosen[family]
		}
		a.planner.chosen[family] = choice
		inUse := a.planner.claim.Endpoints[family].PublicIP.IsValid()
		if inUse && node.Subnets != noSubnets && choice.Underlay != a.pass.Node.Underlay[family] {
			a.options.Log.Info("using interface", "interface", choice.Interface, "address", choice.Address,
				"public", choice.Public, "mtu", choice.MTU, "because", choice.Reason)
		}
	}
}
