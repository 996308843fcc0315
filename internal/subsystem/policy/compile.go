package policy

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"twill/subnet"
)

// An Attachment is a local pod's interface, as the node knows it.
type Attachment struct {
	// Port and PortName are those of the node's end of the veth pair, and Bridge names its bridge.
	Port             int
	PortName, Bridge string
	// MAC and Addresses are those of the pod's end.
	MAC       [6]byte
	Addresses []netip.Addr
	// Routed holds what the node routes through the pod. Its traffic counts as the pod's.
	Routed []netip.Prefix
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
	// Policies holds, by Direction, those that apply to the pod, in the order of evaluation.
	Policies [2][]*Policy
}

// Open reports whether the endpoint allows everything in one direction.
func (e *Endpoint) Open(direction Direction) bool {
	return e.Identified != nil && !slices.ContainsFunc(e.Policies[direction], func(p *Policy) bool {
		return p.Tier == NetworkPolicyTier || slices.ContainsFunc(p.Rules[direction], func(r Rule) bool { return r.Action == Deny })
	})
}

// A Plan is what one node must enforce. Any address of its subnets that is not
// an identified endpoint's is isolated.
type Plan struct {
	// Subnets is indexed by family.
	Subnets   [2]netip.Prefix
	Endpoints []Endpoint
	// PodNetworks is what Cluster.SetPodNetworks was given.
	PodNetworks subnet.Networks
	// Policies holds, by Direction, those that apply to an endpoint.
	Policies [2]map[*Policy]bool

	// The rest is not Compile's to set.

	// Secondary holds the subnets of other networks that share the pods' bridge.
	Secondary []netip.Prefix
	// NodeOpen lets every pod reach its own node.
	NodeOpen bool
	// Logged sends denied packets to the agent.
	Logged bool
}

// Compile finds the policies of a node's attachments. It changes nothing, and its
// cost does not grow with the pods of other nodes: those matter only to a Membership.
func Compile(cluster *Cluster, subnets [2]netip.Prefix, attachments []Attachment) *Plan {
	plan := &Plan{Subnets: subnets, PodNetworks: cluster.podNetworks, Policies: [2]map[*Policy]bool{{}, {}}}
	ordered := map[string][]*Policy{}
	for _, attachment := range attachments {
		endpoint := Endpoint{Attachment: attachment}
		if endpoint.Identified, endpoint.Waiting = cluster.identify(attachment); endpoint.Identified != nil {
			namespace := endpoint.Identified.Namespace
			if ordered[namespace] == nil {
				ordered[namespace] = cluster.orderedPolicies(namespace)
			}
			endpoint.Policies = selecting(ordered[namespace], endpoint.Identified)
		}
		for direction, policies := range endpoint.Policies {
			for _, policy := range policies {
				plan.Policies[direction][policy] = true
			}
		}
		plan.Endpoints = append(plan.Endpoints, endpoint)
	}
	return plan
}

// Faults returns, by each policy's title, why it allows less than it was meant to.
func (p *Plan) Faults() map[string]error {
	faults := map[string]error{}
	for _, policies := range p.Policies {
		for policy := range policies {
			if policy.Fault != "" {
				faults[policy.Title()] = fmt.Errorf("it %s", policy.Fault)
			}
		}
	}
	return faults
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
	case len(c.policies[""]) > 0 && c.namespaces[id.Namespace] == nil:
		return nil, "the pod's namespace has not arrived from the API server"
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

// orderedPolicies returns those that can apply in a namespace, in the order of evaluation.
func (c *Cluster) orderedPolicies(namespace string) []*Policy {
	policies := slices.Collect(maps.Values(c.policies[namespace]))
	for _, policy := range c.policies[""] {
		if policy.Subject.selectsNamespace(namespace, c.namespaces[namespace]) {
			policies = append(policies, policy)
		}
	}
	slices.SortFunc(policies, Compare)
	return policies
}

// selecting returns, by Direction, those of a namespace's policies that apply to a pod.
func selecting(ordered []*Policy, pod *Pod) (policies [2][]*Policy) {
	for _, policy := range ordered {
		if !policy.Subject.Pods.Matches(pod.Labels) {
			continue
		}
		for direction, applies := range policy.Applies {
			if applies {
				policies[direction] = append(policies[direction], policy)
			}
		}
	}
	return policies
}
