package enforcer

import (
	"maps"
	"net/netip"
	"slices"

	"twill/internal/subsystem/policy"
)

// A census works out whose each port is, and remembers enough to notice who left.
//
// For a pod that another plugin attached there is no record. Its port counts as
// the pod's whose status lists the address, and keeps the addresses that the
// status confirmed, whatever the pod does to its interface afterwards.
type census struct {
	// present is the last count, by port.
	present map[int]policy.Attachment
	// vacated holds the pod that left an address which its status still lists.
	vacated map[netip.Addr]policy.PodID
}

// count returns the node's attachments, and the addresses that were given up since the last count.
func (c *census) count(ports []port, cluster *policy.Cluster, node string) (attachments []policy.Attachment, departed []netip.Addr) {
	holders := c.holders(ports)
	if c.vacated == nil {
		c.vacated = map[netip.Addr]policy.PodID{}
	}
	for index, before := range c.present {
		for _, addr := range before.Addresses {
			if holders[addr] != index {
				departed = append(departed, addr)
				c.vacated[addr] = before.Pod
			}
		}
	}
	maps.DeleteFunc(c.vacated, func(addr netip.Addr, left policy.PodID) bool {
		return !slices.ContainsFunc(cluster.PodsWithAddress(addr), func(pod *policy.Pod) bool { return pod.Is(left) })
	})

	present := map[int]policy.Attachment{}
	for _, p := range ports {
		attachment := p.Attachment
		if before := c.present[p.Port]; c.confirmed(p) {
			attachment.MAC, attachment.Addresses = before.MAC, before.Addresses
		}
		attachment.Addresses = slices.DeleteFunc(slices.Clone(attachment.Addresses), func(addr netip.Addr) bool { return holders[addr] != p.Port })
		if len(attachment.Addresses) == 0 {
			continue
		}
		if attachment.Pod.Name == "" {
			c.identify(&attachment, cluster, node)
		}
		present[p.Port] = attachment
		attachments = append(attachments, attachment)
	}
	c.present = present
	return attachments, departed
}

func (c *census) confirmed(p port) bool { return !p.recorded && c.present[p.Port].Pod.Name != "" }

// holders gives each address to one port. A record outranks a confirmed port,
// and that outranks one that merely shows the address. If several only show it,
// one lies, and none gets it.
func (c *census) holders(ports []port) map[netip.Addr]int {
	const nobody = 0
	holders := map[netip.Addr]int{}
	for _, p := range ports {
		if p.recorded || c.confirmed(p) {
			continue
		}
		for _, addr := range p.Addresses {
			if other, shown := holders[addr]; shown && other != p.Port {
				holders[addr] = nobody
			} else {
				holders[addr] = p.Port
			}
		}
	}
	for _, p := range ports {
		if c.confirmed(p) {
			for _, addr := range c.present[p.Port].Addresses {
				holders[addr] = p.Port
			}
		}
	}
	for _, p := range ports {
		if p.recorded {
			for _, addr := range p.Addresses {
				holders[addr] = p.Port
			}
		}
	}
	return holders
}

// identify names the one pod of this node whose status fits an attachment, if there is one.
func (c *census) identify(attachment *policy.Attachment, cluster *policy.Cluster, node string) {
	var fits []*policy.Pod
	for _, addr := range attachment.Addresses {
		for _, pod := range cluster.PodsWithAddress(addr) {
			if pod.Node == node && !pod.Is(c.vacated[addr]) && !slices.Contains(fits, pod) {
				fits = append(fits, pod)
			}
		}
	}
	if len(fits) > 1 {
		fits = slices.DeleteFunc(fits, func(pod *policy.Pod) bool { return pod.Terminating })
	}
	if len(fits) == 1 {
		attachment.Pod = fits[0].PodID
		attachment.Addresses = slices.DeleteFunc(attachment.Addresses, func(addr netip.Addr) bool { return !slices.Contains(fits[0].Addresses, addr) })
	}
}
