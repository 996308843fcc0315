package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
)

// An Attachment is a local pod's interface, as the node knows it.
type Attachment struct {
	// Port is the index of the node's end of the veth pair, and Bridge names its bridge.
	Port   int
	Bridge string
	// MAC and Addresses are those of the pod's end.
	MAC       [6]byte
	Addresses []netip.Addr
	// Pod is zero while the node doesn't know whose interface it is.
	Pod PodID
	// Draining says that connections of an address's last pod are still tracked.
	Draining bool
}

// An Endpoint is an attachment with the policies that apply to it.
type Endpoint struct {
	Attachment
	// Identified is the attachment's pod. While it is nil the endpoint is isolated
	// in both directions, and Waiting says why.
	Identified *Pod
	Waiting    string
	// Policies holds, by Direction, the policies that isolate the pod, sorted by name.
	Policies [2][]*Policy
}

// Open reports whether the endpoint allows everything in one direction.
func (e *Endpoint) Open(direction Direction) bool {
	return e.Identified != nil && len(e.Policies[direction]) == 0
}

// A Plan is what one node must enforce. Any address of its subnets that is not
// an identified endpoint's is isolated.
type Plan struct {
	// Subnets is indexed by family.
	Subnets   [2]netip.Prefix
	Endpoints []Endpoint
	// Policies holds, by Direction, those that isolate an endpoint.
	Policies [2]map[*Policy]bool
	// Groups holds, by key, those that these policies refer to.
	Groups map[string]*Group
}

// Compile finds the policies of a node's attachments. It changes nothing, and its cost does
// not grow with the pods of other nodes: those matter only to a Membership.
func Compile(cluster *Cluster, subnets [2]netip.Prefix, attachments []Attachment) *Plan {
	plan := &Plan{Subnets: subnets, Policies: [2]map[*Policy]bool{{}, {}}, Groups: map[string]*Group{}}
	for _, attachment := range attachments {
		endpoint := Endpoint{Attachment: attachment}
		if endpoint.Identified, endpoint.Waiting = cluster.identify(attachment); endpoint.Identified != nil {
			endpoint.Policies = cluster.isolating(endpoint.Identified)
		}
		for direction, policies := range endpoint.Policies {
			for _, policy := range policies {
				if !plan.Policies[direction][policy] {
					plan.Policies[direction][policy] = true
					plan.addGroups(policy.Rules[direction])
				}
			}
		}
		plan.Endpoints = append(plan.Endpoints, endpoint)
	}
	return plan
}

func (p *Plan) addGroups(rules []Rule) {
	for _, rule := range rules {
		for _, groups := range [][]Group{rule.Peers, rule.NamedPorts} {
			for i := range groups {
				p.Groups[groups[i].Key] = &groups[i]
			}
		}
	}
}

// identify finds an attachment's pod, or says what it is waiting for.
func (c *Cluster) identify(attachment Attachment) (pod *Pod, waiting string) {
	id := attachment.Pod
	pod = c.pods[id.Namespace][id.Name]
	switch {
	case id.Name == "":
		return nil, "no pod of this node, or more than one, lists the address in its status"
	case pod == nil, !pod.Is(id):
		return nil, "the pod has ended, or has not arrived from the API server"
	case attachment.Draining:
		return nil, "the connections of the address's last pod are being removed"
	}
	// Other nodes would take this pod for the one whose status still has its address.
	for _, addr := range attachment.Addresses {
		if listing := c.podsByAddress[addr]; len(listing) > 0 && !slices.Contains(listing, pod) {
			return nil, fmt.Sprintf("the API server still gives %s to %s", addr, listing[0])
		}
	}
	return pod, ""
}

// isolating returns, by Direction, the policies that isolate a pod.
func (c *Cluster) isolating(pod *Pod) (policies [2][]*Policy) {
	for _, policy := range c.policies[pod.Namespace] {
		if !policy.Pods.Matches(pod.Labels) {
			continue
		}
		for direction, isolates := range policy.Isolates {
			if isolates {
				policies[direction] = append(policies[direction], policy)
			}
		}
	}
	for _, list := range policies {
		slices.SortFunc(list, func(a, b *Policy) int { return cmp.Compare(a.Name, b.Name) })
	}
	return policies
}
