package lookup

import (
	"context"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"k8s.io/utils/ptr"
)

// maxTargets bounds the endpoints that one question follows.
const maxTargets = 64

func (p servicePort) port() Port     { return Port{strings.ToLower(p.Protocol), p.Port} }
func (p servicePort) nodePort() Port { return Port{strings.ToLower(p.Protocol), p.NodePort} }

func (s *service) isHeadless() bool { return slices.Contains(s.Spec.ClusterIPs, "None") }

// serviceAt returns the Service that has an address or a node port, or nil.
func (r Resolver) serviceAt(ctx context.Context, dest Target) (found *service, err error) {
	if r.API == nil {
		return nil, r.NoAPI
	}
	err = list(ctx, r.API, "/api/v1/services", url.Values{}, func(s *service) bool {
		// Several Services may share an external address, which may be a node's.
		if _, _, external := s.externalPort(dest); external || slices.Contains(s.Spec.ClusterIPs, dest.Addr.String()) {
			found = s
		}
		return found == nil
	})
	return found, err
}

// followService finds the endpoints that kube-proxy chooses from.
func (r Resolver) followService(ctx context.Context, s *service, sources []End, portText string) (Plan, error) {
	plan := Plan{Source: sources[0], Service: s.Metadata.name()}
	if s.Spec.ExternalName != "" {
		plan.Unknown = fmt.Sprintf("%s is only another name for %s; give an address of that", plan.Service, s.Spec.ExternalName)
		return plan, nil
	}
	if !s.isHeadless() {
		if plan.Source, plan.Via = s.clusterIPFor(sources); plan.Via == nil {
			return plan, fmt.Errorf("%s and the Service %s have no IP version in common", sources[0], plan.Service)
		}
	}
	port, found, err := s.choosePort(portText)
	switch {
	case err != nil:
		return plan, err
	case !found:
		plan.Fault = fmt.Sprintf("the Service %s has no port %s; it has %s", plan.Service, portText, s.listPorts())
		return plan, nil
	case plan.Via != nil:
		plan.Via.Port = port.port()
	}
	set := endpointSet{policy: "internalTrafficPolicy"}
	if s.Spec.InternalTrafficPolicy == "Local" && !s.isHeadless() {
		set.onlyOn = plan.Source.Node
	}
	if plan.Via != nil && plan.Source.Node == "" {
		plan.Unknown = "this follows packets that reach an endpoint's own node; another node would give them its address"
	}
	err = r.addEndpoints(ctx, &plan, s, port, set)
	return plan, err
}

// addEndpoints gives a plan its Targets, or its Fault.
func (r Resolver) addEndpoints(ctx context.Context, plan *Plan, s *service, port servicePort, set endpointSet) error {
	path := "/apis/discovery.k8s.io/v1/namespaces/" + s.Metadata.Namespace + "/endpointslices"
	if err := list(ctx, r.API, path, url.Values{"labelSelector": {"kubernetes.io/service-name=" + s.Metadata.Name}}, func(slice *endpointSlice) bool {
		set.add(slice, s, port, plan.Source)
		return true
	}); err != nil {
		return fmt.Errorf("listing the endpoints of %s: %w", plan.Service, err)
	}
	if plan.Targets = set.chosen(); len(plan.Targets) == 0 {
		plan.Fault = "the Service " + plan.Service + " " + set.whyNone(port)
	}
	if len(plan.Targets) > maxTargets {
		plan.Targets, plan.Unknown = plan.Targets[:maxTargets], fmt.Sprintf("only %d of its %d endpoints are followed", maxTargets, len(plan.Targets))
	}
	return nil
}

func (s *service) clusterIPFor(sources []End) (End, *Target) {
	for _, text := range s.Spec.ClusterIPs {
		for _, source := range sources {
			if addr, err := netip.ParseAddr(text); err == nil && addr.Is4() == source.Addr.Is4() {
				return source, &Target{End: End{Addr: addr}}
			}
		}
	}
	return sources[0], nil
}

// choosePort finds a port by its name or number. A headless Service translates nothing, and so takes any.
func (s *service) choosePort(text string) (port servicePort, found bool, err error) {
	ports := s.Spec.Ports
	if text == "" && len(ports) == 1 {
		return ports[0], true, nil
	}
	if text == "" && !s.isHeadless() {
		return port, false, fmt.Errorf("give a port of the Service %s: %s", s.Metadata.Name, s.listPorts())
	}
	wanted, err := ParsePort(text)
	if i := slices.IndexFunc(ports, func(p servicePort) bool { return text != "" && p.Name == text || p.port() == wanted }); i >= 0 {
		return ports[i], true, nil
	}
	return servicePort{Protocol: wanted.Protocol, Port: wanted.Number}, s.isHeadless(), err
}

func (s *service) listPorts() string {
	var ports []string
	for _, p := range s.Spec.Ports {
		ports = append(ports, p.port().String())
	}
	return strings.Join(ports, ", ")
}

// An endpointSet sorts a Service's endpoints by whether they get traffic, and why not.
type endpointSet struct {
	// onlyOn is the node to which a traffic policy limits them, if one does.
	policy, onlyOn string

	ready, terminating          []Target
	unready, portless, notLocal int
}

func (set *endpointSet) add(slice *endpointSlice, s *service, port servicePort, source End) {
	target, hasPort := Target{Port: port.port()}, s.isHeadless()
	for _, p := range slice.Ports {
		if p.Name == port.Name && !s.isHeadless() {
			target.Port.Number, hasPort = p.Port, true
		}
	}
	for _, endpoint := range slice.Endpoints {
		addr, err := netip.ParseAddr(endpoint.Addresses[0]) // The API server demands one.
		if err != nil || addr.Is4() != source.Addr.Is4() {
			continue
		}
		if target.End = (End{Addr: addr, Node: endpoint.NodeName}); endpoint.TargetRef.Kind == "Pod" {
			target.Pod = endpoint.TargetRef.Namespace + "/" + endpoint.TargetRef.Name
		}
		switch conditions := endpoint.Conditions; {
		case !hasPort:
			set.portless++
		case set.onlyOn != "" && set.onlyOn != target.Node:
			set.notLocal++
		case ptr.Deref(conditions.Ready, true):
			set.ready = append(set.ready, target)
		case ptr.Deref(conditions.Serving, true) && ptr.Deref(conditions.Terminating, false) && !s.isHeadless():
			set.terminating = append(set.terminating, target)
		default:
			set.unready++
		}
	}
}

// chosen falls back on endpoints that are shutting down, as kube-proxy does.
func (set *endpointSet) chosen() []Target {
	targets := set.ready
	if len(targets) == 0 {
		targets = set.terminating
	}
	slices.SortFunc(targets, func(a, b Target) int { return a.Addr.Compare(b.Addr) })
	return slices.Compact(targets)
}

func (set *endpointSet) whyNone(port servicePort) string {
	switch {
	case set.unready > 0:
		return fmt.Sprintf("has no endpoints that are ready, and %d that are not; see its pods' readiness probes", set.unready)
	case set.notLocal > 0:
		return fmt.Sprintf("has no endpoints on %s, and its %s is Local", set.onlyOn, set.policy)
	case set.portless > 0:
		return fmt.Sprintf("has no endpoints for port %s: none of its pods has the targetPort %s; correct that, or name the port in the pods",
			port.port(), port.TargetPort.String())
	}
	return "has no endpoints; check that its selector matches running pods"
}
