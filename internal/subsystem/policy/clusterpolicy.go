package policy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"go4.org/netipx"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"

	"twill/internal/kubeapi"
)

// clusterSpec leaves each rule to be read alone, so that one with a field of a
// later version spoils no other.
type clusterSpec struct {
	v1beta1.ClusterNetworkPolicySpec
	Ingress []json.RawMessage `json:"ingress"`
	Egress  []json.RawMessage `json:"egress"`
}

// clusterRule is a rule of either direction: an egress peer has every field of an ingress peer.
type clusterRule struct {
	v1beta1.ClusterNetworkPolicyEgressRule
	From []v1beta1.ClusterNetworkPolicyEgressPeer `json:"from"`
}

var (
	tiersByName   = map[v1beta1.Tier]Tier{v1beta1.AdminTier: AdminTier, v1beta1.BaselineTier: BaselineTier}
	actionsByName = map[v1beta1.ClusterNetworkPolicyRuleAction]Action{
		v1beta1.ClusterNetworkPolicyRuleActionAccept: Accept,
		v1beta1.ClusterNetworkPolicyRuleActionDeny:   Deny,
		v1beta1.ClusterNetworkPolicyRuleActionPass:   Pass,
	}
)

// DecodeClusterPolicy reads a ClusterNetworkPolicy. What it doesn't know fails
// closed, and the policy's Fault names it.
func DecodeClusterPolicy(object kubeapi.Object) *Policy {
	var outer struct{ Spec json.RawMessage }
	var spec clusterSpec
	specErr := cmp.Or(json.Unmarshal(object.JSON, &outer), unmarshalStrict(outer.Spec, &spec))

	policy := &Policy{Name: object.Name(), Priority: spec.Priority}
	var known bool
	if policy.Tier, known = tiersByName[spec.Tier]; !known {
		policy.Tier, specErr = AdminTier, fmt.Errorf("unknown tier %q", spec.Tier)
	}
	var subjectErr error
	policy.Subject, subjectErr = podSelectorOf(spec.Subject.Namespaces, spec.Subject.Pods)

	for direction, rules := range [...][]json.RawMessage{Ingress: spec.Ingress, Egress: spec.Egress} {
		policy.Applies[direction] = len(rules) > 0
		for n, text := range rules {
			rule, err := decodeClusterRule(text)
			if err != nil {
				var effect string
				rule, effect = failClosed(rule)
				policy.Fault = cmp.Or(policy.Fault, fmt.Sprintf("has a rule that twill cannot apply, spec.%s[%d] (%v), which therefore %s", Direction(direction), n, err, effect))
			}
			policy.Rules[direction] = append(policy.Rules[direction], rule)
		}
	}
	if err := cmp.Or(specErr, subjectErr); err != nil {
		policy.denyOnly()
		policy.Fault = fmt.Sprintf("has a spec that twill cannot apply (%v), so it accepts and passes nothing, for every pod that it may select", err)
	}
	return policy
}

// unmarshalStrict fills in all that it knows, and then fails if there was more.
func unmarshalStrict[T any](text []byte, into *T) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	return decoder.Decode(into)
}

// failClosed returns what the API's documentation makes of a rule that is not understood.
func failClosed(rule Rule) (closed Rule, effect string) {
	if closed, effect = denyAll, "denies everything"; rule.Action == Accept {
		closed, effect = matchNothing, "matches nothing"
	}
	closed.Name = rule.Name
	return closed, effect
}

// denyOnly takes from a policy all that could let a connection through.
func (p *Policy) denyOnly() {
	for _, rules := range p.Rules {
		for n := range rules {
			if rules[n].Action == Accept {
				rules[n], _ = failClosed(rules[n])
			} else {
				rules[n].Action, rules[n].UnknownPods = Deny, rules[n].hasPods
			}
		}
	}
}

func decodeClusterRule(text []byte) (Rule, error) {
	var source clusterRule
	err := unmarshalStrict(text, &source)
	action, known := actionsByName[source.Action]
	if !known {
		return Rule{Name: source.Name, Action: Deny}, fmt.Errorf("unknown action %q", source.Action)
	}
	rule := Rule{Name: source.Name, Action: action}
	err = cmp.Or(err, rule.setPeers(slices.Concat(source.From, source.To)), rule.setProtocols(source.Protocols))
	return rule, err
}

func (r *Rule) setPeers(peers []v1beta1.ClusterNetworkPolicyEgressPeer) error {
	if len(peers) == 0 {
		return errors.New("no peers")
	}
	var pods []PodSelector
	var nodes []Selector
	var networks netipx.IPSetBuilder
	for _, peer := range peers {
		var err error
		switch {
		case peer.Nodes != nil:
			var selector Selector
			selector, err = selectorOf(peer.Nodes)
			nodes = append(nodes, selector)
		case len(peer.Networks) > 0:
			for _, text := range peer.Networks {
				network, valid := parseCIDR(string(text))
				if !valid {
					return fmt.Errorf("%q is not a network", text)
				}
				networks.AddPrefix(network)
			}
		case len(peer.DomainNames) > 0:
			err = r.addDomains(peer.DomainNames)
		default:
			var selector PodSelector
			selector, err = podSelectorOf(peer.Namespaces, peer.Pods)
			pods = append(pods, selector)
		}
		if err != nil {
			return err
		}
	}
	r.Peers, r.Blocks, r.hasPods = podGroups(pods), *finish(&networks), len(pods) > 0
	r.UnknownPods = r.Action == Deny && r.hasPods
	if len(nodes) > 0 {
		r.Peers = append(r.Peers, newGroup(Group{nodes: nodes}))
	}
	return nil
}

func (r *Rule) addDomains(names []v1beta1.DomainName) error {
	if r.Action != Accept {
		return errors.New("domainNames is only for Accept")
	}
	for _, text := range names {
		domain, valid := parseDomain(string(text))
		if !valid {
			return fmt.Errorf("%q is not a domain name", text)
		}
		r.Domains = append(r.Domains, domain)
	}
	return nil
}

func (r *Rule) setProtocols(protocols []v1beta1.ClusterNetworkPolicyProtocol) error {
	r.AnyPort = len(protocols) == 0
	for _, p := range protocols {
		switch {
		case p.TCP != nil:
			r.Ports = append(r.Ports, portRangeOf(TCP, p.TCP.DestinationPort))
		case p.UDP != nil:
			r.Ports = append(r.Ports, portRangeOf(UDP, p.UDP.DestinationPort))
		case p.SCTP != nil:
			r.Ports = append(r.Ports, portRangeOf(SCTP, p.SCTP.DestinationPort))
		case p.DestinationNamedPort != "":
			// The container's port says which protocol it is.
			for _, protocol := range []Protocol{TCP, UDP, SCTP} {
				r.NamedPorts = append(r.NamedPorts, newGroup(Group{Port: PortName{p.DestinationNamedPort, protocol}}))
			}
		default:
			return errors.New("a protocol of an unknown kind")
		}
	}
	if slices.ContainsFunc(r.Ports, func(ports PortRange) bool { return ports.Last == 0 }) {
		return errors.New("a port of an unknown kind")
	}
	return nil
}

func portRangeOf(protocol Protocol, port *v1beta1.Port) PortRange {
	switch {
	case port == nil:
		return PortRange{protocol, 0, math.MaxUint16}
	case port.Range != nil:
		return PortRange{protocol, uint16(port.Range.Start), uint16(port.Range.End)}
	default:
		return PortRange{protocol, uint16(port.Number), uint16(port.Number)}
	}
}

// podSelectorOf reads a subject or a peer. With an error it returns one that selects no less.
func podSelectorOf(namespaces *metav1.LabelSelector, pods *v1beta1.NamespacedPod) (selector PodSelector, err error) {
	switch {
	case namespaces != nil:
		selector.Namespaces, err = selectorOf(namespaces)
		return selector, err
	case pods != nil:
		var podErr error
		selector.Namespaces, err = selectorOf(&pods.NamespaceSelector)
		selector.Pods, podErr = selectorOf(&pods.PodSelector)
		return selector, cmp.Or(err, podErr)
	default:
		return selector, errors.New("a selector of an unknown kind")
	}
}

// selectorOf leaves out, with an error, a requirement whose operator it doesn't know.
// The API server checks no operator in a custom resource.
func selectorOf(source *metav1.LabelSelector) (selector Selector, err error) {
	for _, key := range slices.Sorted(maps.Keys(source.MatchLabels)) {
		selector = append(selector, Requirement{Key: key, Operator: "In", Values: []string{source.MatchLabels[key]}})
	}
	for _, e := range source.MatchExpressions {
		switch e.Operator {
		case metav1.LabelSelectorOpIn, metav1.LabelSelectorOpNotIn, metav1.LabelSelectorOpExists, metav1.LabelSelectorOpDoesNotExist:
			selector = append(selector, Requirement{Key: e.Key, Operator: string(e.Operator), Values: e.Values})
		default:
			err = fmt.Errorf("unknown operator %q", e.Operator)
		}
	}
	return selector, err
}

// UsesNodes reports whether a rule selects nodes.
func (p *Policy) UsesNodes() bool {
	return slices.ContainsFunc(p.Groups(Egress), func(group *Group) bool { return len(group.nodes) > 0 })
}
