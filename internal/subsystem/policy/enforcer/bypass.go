package enforcer

import (
	"fmt"
	"net/netip"
	"slices"

	"twill/internal/cnistate"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// findBypass returns an error if a pod has an address of the node's subnets, but no port.
//
// A delegate such as macvlan or ipvlan leaves no link on the node, so the signs
// are in the plugins' files. Those can outlive a pod, and its status can lag, so
// it takes both. A second interface from Multus is not the flannel plugin's.
func findBypass(ports []port, subnets subnet.Networks, cluster *policy.Cluster) error {
	hasPort := func(addr netip.Addr) bool {
		return slices.ContainsFunc(ports, func(p port) bool { return slices.Contains(p.Addresses, addr) })
	}
	var first netip.Addr
	var kind string
	for network, kinds := range otherDelegates() {
		reserved, _ := cnistate.Reserved(network) // What cannot be read is no sign.
		for addr, id := range reserved {
			bypasses := kinds[id.Container] != "" && subnets.Contains(addr) && !hasPort(addr) && len(cluster.PodsWithAddress(addr)) > 0
			// The same one each time, so that the problem is logged once.
			if bypasses && (!first.IsValid() || addr.Less(first)) {
				first, kind = addr, kinds[id.Container]
			}
		}
	}
	if !first.IsValid() {
		return nil
	}
	return fmt.Errorf("the pod %s is attached by %q, past every filter: %w", cluster.PodsWithAddress(first)[0], kind, errNoBridge)
}

// otherDelegates returns the type of each delegate but the bridge plugin, by network and container.
func otherDelegates() map[string]map[string]string {
	kinds := map[string]map[string]string{}
	delegates, _ := cnistate.Delegates(cnistate.DelegateDir) // What cannot be read is no sign.
	for _, d := range delegates {
		if d.Config == nil || d.IsBridge() {
			continue
		}
		if kinds[d.Network] == nil {
			kinds[d.Network] = map[string]string{}
		}
		kinds[d.Network][d.Container] = d.Type
	}
	return kinds
}
