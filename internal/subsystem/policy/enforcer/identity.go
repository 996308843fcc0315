package enforcer

import (
	"maps"
	"net/netip"
	"slices"

	"twill/internal/model"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// identities works out whose each port is, and remembers enough to notice who left.
//
// A pod that another plugin attached may be in no record or cache. Its port counts as
// the pod's whose status lists the address, and keeps the addresses that the
// status confirmed, whatever the pod does to its interface afterwards.
type identities struct {
	// present is the last result, by port.
	present map[int]policy.Attachment
	// vacated holds the pod that left an address which its status still lists.
	vacated map[netip.Addr]policy.PodID
}

// update returns the node's attachments, and the addresses that were released since the last call.
func (ids *identities) update(ports []model.Endpoint, cluster *policy.Cluster, node string) (attachments []policy.Attachment, departed []netip.Addr) {
	owners := ids.owners(ports)
	if ids.vacated == nil {
		ids.vacated = map[netip.Addr]policy.PodID{}
	}
	for index, before := range ids.present {
		for _, addr := range before.Addresses {
			if owners[addr] != index {
				departed = append(departed, addr)
				ids.vacated[addr] = before.Pod
			}
		}
	}
	maps.DeleteFunc(ids.vacated, func(addr netip.Addr, left policy.PodID) bool {
		return !slices.ContainsFunc(cluster.PodsWithAddress(addr), func(pod *policy.Pod) bool { return pod.Is(left) })
	})

	present := map[int]policy.Attachment{}
	for _, p := range ports {
		attachment := policy.Attachment{Port: p.Port, PortName: p.PortName, Bridge: p.Bridge, MAC: p.MAC, Addresses: p.Addresses, Pod: policy.PodID(p.Pod)}
		if before := ids.present[p.Port]; ids.confirmed(p) {
			attachment.MAC, attachment.Addresses = before.MAC, before.Addresses
		}
		attachment.Addresses = slices.DeleteFunc(slices.Clone(attachment.Addresses), func(addr netip.Addr) bool { return owners[addr] != p.Port })
		if len(attachment.Addresses) == 0 {
			continue
		}
		if attachment.Pod.Name == "" {
			ids.identify(&attachment, cluster, node)
		}
		present[p.Port] = attachment
		attachments = append(attachments, attachment)
	}
	ids.present = present
	return attachments, departed
}

func isRecorded(p model.Endpoint) bool { return p.Recorded || p.Cached }

func (ids *identities) confirmed(p model.Endpoint) bool {
	return !isRecorded(p) && ids.present[p.Port].Pod.Name != ""
}

// owners gives each address to one port. A record outranks a confirmed port,
// and that outranks one that merely shows the address. If several only show it,
// one is false, and none gets it.
func (ids *identities) owners(ports []model.Endpoint) map[netip.Addr]int {
	const nobody = 0
	owners := map[netip.Addr]int{}
	for _, p := range ports {
		if isRecorded(p) || ids.confirmed(p) {
			continue
		}
		for _, addr := range p.Addresses {
			if other, shown := owners[addr]; shown && other != p.Port {
				owners[addr] = nobody
			} else {
				owners[addr] = p.Port
			}
		}
	}
	for _, p := range ports {
		if ids.confirmed(p) {
			for _, addr := range ids.present[p.Port].Addresses {
				owners[addr] = p.Port
			}
		}
	}
	for _, p := range ports {
		if isRecorded(p) {
			for _, addr := range p.Addresses {
				owners[addr] = p.Port
			}
		}
	}
	return owners
}

// identify names the one pod of this node whose status fits an attachment, if there is one.
func (ids *identities) identify(attachment *policy.Attachment, cluster *policy.Cluster, node string) {
	var fits []*policy.Pod
	for _, addr := range attachment.Addresses {
		for _, pod := range cluster.PodsWithAddress(addr) {
			if pod.Node == node && !pod.Is(ids.vacated[addr]) && !slices.Contains(fits, pod) {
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

// isLocal reports whether an address is in the node's subnets.
func (n node) isLocal(addr netip.Addr) bool { return n.subnets[subnet.FamilyOf(addr)].Contains(addr) }

// confine returns the endpoints with only those addresses that are in the node's subnets.
func (n node) confine(all []model.Endpoint) []model.Endpoint {
	ports := slices.Clone(all)
	for i := range ports {
		ports[i].Addresses = slices.DeleteFunc(slices.Clone(ports[i].Addresses), func(addr netip.Addr) bool { return !n.isLocal(addr) })
	}
	return ports
}
