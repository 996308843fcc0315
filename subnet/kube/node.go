package kube

import (
	"bytes"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"twill/internal/kubeapi"
	"twill/subnet"
)

// Protobuf field numbers, from k8s.io/api/core/v1/generated.proto.
const (
	specPodCIDR, specPodCIDRs         = 1, 7
	statusConditions, statusAddresses = 4, 5
	conditionType, conditionStatus    = 1, 2
	conditionReason                   = 5
	addressType, addressValue         = 1, 2
	podSpecNodeName                   = 10
	metaDeletionTimestamp             = 9
	configMapData                     = 2
)

// The condition that the store sets, and the reason by which it knows its own.
const networkUnavailable, ownReason = "NetworkUnavailable", "TwillIsUp"

// A node is all that the store keeps of a Node. It never changes.
type node struct {
	lease subnet.Lease
	// local is set for this agent's own Node only.
	local *localNode
}

type localNode struct {
	uid         string
	annotations annotations
	internal    []netip.Addr
	// available says that the NetworkUnavailable condition is False.
	available bool
}

func (n *node) equal(other *node) bool {
	a, b := n.local, other.local
	return n.lease.Equal(other.lease) && (a == nil || a.uid == b.uid && a.available == b.available &&
		maps.Equal(a.annotations, b.annotations) && slices.Equal(a.internal, b.internal))
}

// A nodeDecoder reads Nodes, one at a time.
type nodeDecoder struct {
	self   string
	prefix []byte
	// scratch is reused, because most events change nothing that is kept.
	scratch annotations
}

// decode returns nil for a Node that is neither this one nor a peer.
func (d *nodeDecoder) decode(object kubeapi.Object) *node {
	found := d.scratch
	clear(found)
	for key, value := range object.Annotations() {
		if name, ours := bytes.CutPrefix(key, d.prefix); ours {
			found[string(name)] = string(value)
		}
	}
	name := object.Name()
	if name != d.self && found[managedKey] != "true" {
		return nil
	}
	n := &node{lease: subnet.Lease{
		Name: name, Backend: found[backendKey], Offers: found[offersKey], Age: object.Created(),
		Live:      hasCondition(object, "Ready", "True") && object.Meta().Get(metaDeletionTimestamp) == nil,
		Addresses: readAddresses(object, "InternalIP", "ExternalIP"), Windows: runsWindows(object),
	}}
	for family, keys := range familyKeys {
		endpoint := &n.lease.Endpoints[family]
		endpoint.Data = found[keys.data]
		var err error
		if endpoint.PublicIP, err = found.address(keys.publicIP); err != nil {
			endpoint.Defect = err.Error()
		}
	}
	readPodCIDRs(object, &n.lease)
	if name == d.self {
		n.local = &localNode{
			uid: object.UID(), annotations: maps.Clone(found),
			internal: readAddresses(object, "InternalIP"), available: hasCondition(object, networkUnavailable, "False"),
		}
	}
	return n
}

func runsWindows(object kubeapi.Object) bool {
	for key, value := range object.Labels() {
		if string(key) == "kubernetes.io/os" {
			return string(value) == "windows"
		}
	}
	return false
}

func readPodCIDRs(object kubeapi.Object, lease *subnet.Lease) {
	for field, text := range object.Spec().Fields() {
		if field != specPodCIDR && field != specPodCIDRs || len(text) == 0 {
			continue
		}
		cidr, err := netip.ParsePrefix(string(text))
		if err != nil {
			lease.Defect = fmt.Sprintf("the podCIDR %.60q is not an address range; delete the Node and let it join again", string(text))
			continue
		}
		lease.Endpoints[subnet.FamilyOf(cidr.Addr())].Subnet = cidr.Masked()
	}
}

func readAddresses(object kubeapi.Object, types ...string) []netip.Addr {
	var addrs []netip.Addr
	for address := range object.Status().All(statusAddresses) {
		if !slices.ContainsFunc(types, func(t string) bool { return address.Is(addressType, t) }) {
			continue
		}
		if addr, err := netip.ParseAddr(address.Text(addressValue)); err == nil {
			addrs = append(addrs, addr.Unmap().WithZone(""))
		}
	}
	return addrs
}

func hasCondition(object kubeapi.Object, kind, status string) bool {
	for condition := range object.Status().All(statusConditions) {
		if condition.Is(conditionType, kind) {
			return condition.Is(conditionStatus, status)
		}
	}
	return false
}
