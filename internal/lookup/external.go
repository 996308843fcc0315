package lookup

import (
	"context"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// loadBalancerAt returns the Service's load balancer with an address, if it has one.
func (s *service) loadBalancerAt(addr netip.Addr) (found loadBalancer, exists bool) {
	ingress := s.Status.LoadBalancer.Ingress
	if i := slices.IndexFunc(ingress, func(lb loadBalancer) bool { return lb.IP == addr.String() }); i >= 0 {
		return ingress[i], true
	}
	return found, false
}

// externalPort returns the Service's port behind an external address, a load balancer or a node port.
func (s *service) externalPort(dest Target) (port servicePort, isNodePort, found bool) {
	_, external := s.loadBalancerAt(dest.Addr)
	external = external || slices.Contains(s.Spec.ExternalIPs, dest.Addr.String())
	for _, port := range s.Spec.Ports {
		if external && port.port() == dest.Port {
			return port, false, true
		}
		if dest.Node != "" && port.nodePort() == dest.Port {
			return port, true, true
		}
	}
	return port, false, false
}

// admits reports whether loadBalancerSourceRanges lets a source in.
func (s *service) admits(source netip.Addr) bool {
	ranges := s.Spec.LoadBalancerSourceRanges
	return len(ranges) == 0 || slices.ContainsFunc(ranges, func(text string) bool {
		allowed, _ := netip.ParsePrefix(strings.TrimSpace(text))
		return allowed.Contains(source)
	})
}

// followExternal plans for a destination that has an externalPort, as kube-proxy treats it.
func (r Resolver) followExternal(ctx context.Context, s *service, source End, dest Target) (Plan, error) {
	port, isNodePort, _ := s.externalPort(dest)
	if dest.Pod = ""; !isNodePort && source.Node != "" {
		dest.Node = "" // Every node translates it, so the source's own does.
	}
	plan := Plan{Source: source, Service: s.Metadata.name(), Via: &dest}
	switch lb, isBalancer := s.loadBalancerAt(dest.Addr); {
	case !isBalancer || isNodePort:
	case !s.admits(source.Addr):
		plan.Fault = fmt.Sprintf("the Service %s does not have %s in its loadBalancerSourceRanges", plan.Service, source.Addr)
		return plan, nil
	case lb.IPMode == "Proxy":
		plan.Unknown = fmt.Sprintf("the load balancer at %s makes connections of its own; ask from its address to a node's port %s", dest.Addr, port.nodePort())
		return plan, nil
	}
	// A Local policy leaves a node's own traffic, and its pods', to all endpoints.
	local, fromEntry := s.Spec.ExternalTrafficPolicy == "Local", source.Node != "" && !plan.Detours()
	_, fromPod := r.Locate(source.Addr)
	plan.LocalOnly, plan.Masqueraded = local && !fromEntry, !local || fromEntry && !fromPod
	set := endpointSet{policy: "externalTrafficPolicy"}
	if plan.LocalOnly {
		set.onlyOn = dest.Node
	}
	if err := r.addEndpoints(ctx, &plan, s, port, set); err != nil {
		return plan, err
	}
	switch {
	case plan.Fault != "" && plan.LocalOnly && fromPod:
		plan.Fault, plan.Unknown = "", plan.Fault+", so it fails unless the pod's address is exempt from masquerading"
	case plan.Fault == "" && !local && source.Node == "" && dest.Node == "":
		plan.Unknown = fmt.Sprintf("this follows packets that reach an endpoint's own node; for the way through another, ask for its address and port %s", port.nodePort())
	}
	return plan, nil
}

// hostPortAt returns the pod's port behind a node's, or nil.
func (r Resolver) hostPortAt(ctx context.Context, dest Target) (found *Target, err error) {
	running := url.Values{"fieldSelector": {"spec.nodeName=" + dest.Node + ",status.phase!=Succeeded,status.phase!=Failed"}}
	err = list(ctx, r.API, "/api/v1/pods", running, func(p *pod) bool {
		if p.Spec.HostNetwork {
			return true // Its ports are the node's own.
		}
		for _, container := range p.Spec.Containers {
			for _, port := range container.Ports {
				bound, _ := netip.ParseAddr(port.HostIP)
				if (Port{strings.ToLower(port.Protocol), port.HostPort}) != dest.Port || bound.IsValid() && !bound.IsUnspecified() && bound != dest.Addr {
					continue
				}
				for _, own := range p.Status.PodIPs {
					if own.IP.Is4() == dest.Addr.Is4() {
						found = &Target{End{own.IP, p.Metadata.name(), dest.Node}, Port{dest.Port.Protocol, port.ContainerPort}}
					}
				}
			}
		}
		return found == nil
	})
	return found, err
}
