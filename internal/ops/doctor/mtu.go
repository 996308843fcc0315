package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"twill/internal/endpoints"
	"twill/internal/finding"
	"twill/internal/status"
	"twill/subnet"
)

// checkMTU names the pods whose MTU is not the one that a new pod would get.
// Both ends of a veth pair are made with the same one.
func (n *nodeState) checkMTU() status.Check {
	const check = "MTU"
	var subnets [2]netip.Prefix
	for _, own := range n.Subnets {
		subnets[subnet.FamilyOf(own.Range.Addr())] = own.Range
	}
	pods, err := endpoints.Read(n.Host, subnets)
	if err != nil {
		return status.Undecided(check, "cannot list the pods: %v", err)
	}
	var larger, smaller []string
	for _, pod := range pods.List {
		port, err := netlink.LinkByIndex(pod.Port)
		if err != nil || !slices.ContainsFunc(pod.Addresses, n.IsLocal) {
			continue
		}
		name := pod.Addresses[0].String()
		if pod.Pod.Name != "" {
			name = pod.Pod.Namespace + "/" + pod.Pod.Name
		}
		if mtu := port.Attrs().MTU; mtu > max(n.MTU, n.ReceiveMTU) {
			larger = append(larger, fmt.Sprintf("%s (%d)", name, mtu))
		} else if mtu < n.MTU {
			smaller = append(smaller, fmt.Sprintf("%s (%d)", name, mtu))
		}
	}
	switch {
	case len(larger) > 0:
		return status.Failed(check, "the network carries %d bytes, and these pods still have a larger MTU, so their large packets may be lost: %s; "+
			"the agent resizes those that it can, and `twill status` says what stops it; restart any that remain",
			n.MTU, finding.Some(larger))
	case len(smaller) > 0:
		return status.Checked(check, fmt.Sprintf("the network carries %d bytes; these pods use less: %s", n.MTU, finding.Some(smaller)))
	}
	return status.Checked(check, fmt.Sprintf("every pod has %d", n.MTU))
}
