package enforcer

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"twill/internal/cni/bridge"
	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cnistate/statefile"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// A delegate is what the flannel plugin, twill's or Flannel's, saves of the one that it called.
type delegate struct{ Name, Type string }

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
		reserved, _ := hostlocal.Reserved("", network) // What cannot be read is no sign.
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
	paths, _ := statefile.List(flannel.DefaultDataDir) // What cannot be read is no sign.
	for _, path := range paths {
		saved, found, _ := statefile.ReadJSON[delegate](path)
		if !found || saved.Type == bridge.Name || saved.Type == bridge.OwnName {
			continue
		}
		if kinds[saved.Name] == nil {
			kinds[saved.Name] = map[string]string{}
		}
		container, _, _ := strings.Cut(filepath.Base(path), "@")
		kinds[saved.Name][container] = saved.Type
	}
	return kinds
}
