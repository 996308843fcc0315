package bridgefilter

import (
	"fmt"
	"slices"
	"strings"

	"twill/internal/linux/kernel"
	"twill/internal/linux/sysctl"
	"twill/internal/model"
	"twill/subnet"
)

// directPeers counts, by family, the peers whose pods are routed out of the underlay's interface.
type directPeers [2]int

func (d *directPeers) update(pass *model.Pass) {
	count := func(family subnet.Family, peer *model.Peer, each int) {
		if peer != nil && slices.ContainsFunc(peer.Plan.Routes, func(r kernel.Route) bool { return r.Link == pass.Node.Underlay[family].Interface }) {
			d[family] += each
		}
	}
	if pass.Replanned {
		*d = directPeers{}
		for key, peer := range pass.Peers {
			count(key.Family, peer, +1)
		}
		return
	}
	for _, change := range pass.Changed {
		count(change.Family, change.Old, -1)
		count(change.Family, change.New, +1)
	}
}

// checkUnderlay says if Services fail because the node's NIC is in a filtering bridge.
//
// When a translated packet's route leads back into the bridge that it came from,
// br_netfilter bridges it, and a bridge sends nothing out of the port it came in
// by. Every cure changes how the bridge treats its other users, so it is the operator's.
func (b *bridgeFilter) checkUnderlay(pass *model.Pass) error {
	var name string
	var cures []string
	for _, family := range pass.Node.Families() {
		link, found := pass.Host.Interface(pass.Node.Underlay[family].Interface)
		// With BGP, the routes to peers are in no peer's plan.
		if !found || link.Link.Type() != "bridge" || b.env.Watches == nil || b.direct[family] == 0 && pass.Config.BackendType != "bgp" {
			continue
		}
		if b.global[family] {
			name, cures = link.Name, append(cures, "`sysctl -w "+strings.ReplaceAll(sysctl.BridgeFiltering[family], "/", ".")+"=0`")
		}
		if own, _ := kernel.BridgeFilters(link.Index); own[family] { // A bridge that is gone filters nothing.
			name, cures = link.Name, append(cures, fmt.Sprintf("`ip link set %s type bridge nf_call_%s 0`", link.Name, [...]string{"iptables", "ip6tables"}[family]))
		}
	}
	if len(cures) == 0 {
		return nil
	}
	return fmt.Errorf("a NodePort or load balancer on this node cannot reach pods on other nodes, because br_netfilter filters the bridge %s; "+
		"run %s, and keep that setting. Pods stay filtered, but iptables no longer sees other bridged traffic. Or use a backend with a tunnel",
		name, strings.Join(cures, " and "))
}
