package enforcer

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"twill/internal/cnistate"
	"twill/internal/endpoints"
	"twill/internal/model"
	"twill/internal/subsystem/policy"
)

var errNoBridge = errors.New("policy can only be enforced on a bridge; use the bridge plugin as the delegate and restart such pods, or set --network-policy=off")

// findUnfiltered returns an error if a pod has an address of the node's subnets, but no port.
//
// A delegate such as macvlan or ipvlan leaves no link on the node, so the signs
// are in the plugins' files. Those can outlive a pod, and its status can lag, so
// it takes both. A second interface from Multus is not the flannel plugin's.
func (n node) findUnfiltered(portless []*policy.Pod) error {
	for _, link := range n.host.Interfaces {
		if link.Link.Type() == "veth" && endpoints.IsGateway(link, n.subnets) {
			return fmt.Errorf("the pods' gateway is on %s: %w", link.Name, errNoBridge)
		}
	}
	for _, pod := range portless {
		if delegate := delegateOf(pod.Addresses); delegate.Type != "" && !delegate.IsBridge() {
			return fmt.Errorf("the pod %s is attached by %q, past every filter: %w", pod, delegate.Type, errNoBridge)
		}
	}
	return nil
}

// delegateOf returns the plugin that was given one of some addresses. Files that cannot be read show nothing.
func delegateOf(addresses []netip.Addr) (delegate cnistate.Delegate) {
	networks, _ := cnistate.Networks()
	for _, network := range networks {
		reserved, _ := cnistate.Reserved(network)
		for _, addr := range addresses {
			if id, found := reserved[addr]; found && delegate.Type == "" {
				delegate, _ = cnistate.FindDelegate(cnistate.DelegateDir, id)
			}
		}
	}
	return delegate
}

// portless returns the pods that list an address of the node's which no port has.
// They are sorted, so that a problem stays the same and is logged once.
func (e *enforcer) portless(ports []model.Endpoint) (pods []*policy.Pod) {
	attached := map[netip.Addr]bool{}
	for _, port := range ports {
		for _, addr := range port.Addresses {
			attached[addr] = true
		}
	}
	for _, key := range slices.Sorted(maps.Keys(e.localPods)) {
		pod := e.localPods[key]
		if slices.ContainsFunc(pod.Addresses, func(addr netip.Addr) bool { return e.node.isLocal(addr) && !attached[addr] }) {
			pods = append(pods, pod)
		}
	}
	return pods
}
