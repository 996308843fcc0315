// Package lookup turns a question about a connection, which may name pods and
// Services, into the addresses that its packets have. It asks the API server
// once for each question, and watches nothing. It builds on any system.
package lookup

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"twill/internal/kubeapi"
)

// A Query is a question in the words of a command line.
type Query struct {
	// Source is an address or a pod. Dest may also be a Service.
	Source, Dest string
	// Port is like 80, 53/udp or icmp, or the name of a Service's port. It may be empty.
	Port string
	// Namespace is that of a name without one.
	Namespace string
}

// A Resolver answers queries.
type Resolver struct {
	// API is nil where there is no API server to ask, and NoAPI then says why.
	API   *kubeapi.Client
	NoAPI error
	// Locate returns the node that holds an address, if any, and whether the
	// address is in the pod network.
	Locate func(netip.Addr) (node string, isPod bool)
}

// Resolve makes the plan for a query. Two ends with several addresses are taken
// to use the first family that they share.
func (r Resolver) Resolve(ctx context.Context, query Query) (Plan, error) {
	plan, err := r.resolve(ctx, query)
	_, plan.FromPodNetwork = r.Locate(plan.Source.Addr)
	return plan, err
}

func (r Resolver) resolve(ctx context.Context, query Query) (Plan, error) {
	sources, _, err := r.find(ctx, query.Source, query.Namespace, false)
	if err != nil {
		return Plan{}, err
	}
	dests, service, err := r.find(ctx, query.Dest, query.Namespace, true)
	if err != nil {
		return Plan{}, err
	}
	if service != nil {
		return r.followService(ctx, service, sources, query.Port)
	}
	port, err := ParsePort(query.Port)
	if err != nil {
		return Plan{}, err
	}
	for _, dest := range dests {
		if i := slices.IndexFunc(sources, func(source End) bool { return source.Addr.Is4() == dest.Addr.Is4() }); i >= 0 {
			return r.followAddress(ctx, sources[i], Target{dest, port}, query.Port)
		}
	}
	return Plan{}, fmt.Errorf("%s and %s have no IP version in common; give two addresses of one", query.Source, query.Dest)
}

// followAddress plans for a destination that may turn out to be a Service's, or a host port.
func (r Resolver) followAddress(ctx context.Context, source End, dest Target, port string) (Plan, error) {
	plan := Plan{Source: source, Targets: []Target{dest}}
	if _, isPod := r.Locate(dest.Addr); isPod {
		return plan, nil
	}
	service, err := r.serviceAt(ctx, dest)
	switch {
	case errors.Is(err, ErrNoKubernetes):
	case err != nil:
		plan.Unknown = fmt.Sprintf("cannot tell whether %s is a Service's address: %v", dest.Addr, err)
	case service != nil && slices.Contains(service.Spec.ClusterIPs, dest.Addr.String()):
		return r.followService(ctx, service, []End{source}, port)
	case service != nil:
		return r.followExternal(ctx, service, source, dest)
	case dest.Node != "" && dest.Port != ICMP:
		if target, err := r.hostPortAt(ctx, dest); err != nil {
			plan.Unknown = fmt.Sprintf("cannot tell whether %s is a pod's host port: %v", dest, err)
		} else if target != nil {
			plan.Via, plan.Targets = &dest, []Target{*target}
		}
	}
	return plan, nil
}

// ErrNoKubernetes is the NoAPI of a network that has no Services.
var ErrNoKubernetes = errors.New("this network runs without Kubernetes")

// ErrNoObject begins the error for a name that no pod or Service has.
var ErrNoObject = errors.New("there is no")

// MayBeDomain reports whether a name that no object has may be a domain's.
func MayBeDomain(name string) bool {
	return strings.Contains(name, ".") && !strings.Contains(name, "/")
}

// find reads an address, [NAMESPACE/]NAME, or as kubectl does KIND/NAME, which
// may be KIND/NAMESPACE/NAME. A name without a kind is a pod's first.
func (r Resolver) find(ctx context.Context, text, namespace string, orService bool) ([]End, *service, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		addr = addr.Unmap().WithZone("")
		node, _ := r.Locate(addr)
		return []End{{Addr: addr, Node: node}}, nil, nil
	}
	candidates := readName(text, namespace, orService)
	if len(candidates) == 0 {
		return nil, nil, fmt.Errorf("%q is neither an address nor a name; write a pod as NAMESPACE/NAME", text)
	}
	if r.API == nil {
		return nil, nil, fmt.Errorf("cannot look up %q: %w; give an address", text, r.NoAPI)
	}
	for _, name := range candidates {
		var (
			ends  []End
			found *service
			err   error
		)
		if name.resource == services {
			found, err = kubeapi.GetJSON[service](ctx, r.API, name.path(), nil)
		} else {
			ends, err = r.podEnds(ctx, name)
		}
		if kubeapi.StatusCode(err) != http.StatusNotFound {
			return ends, found, err
		}
	}
	kinds := "pod"
	if orService {
		kinds = "pod or Service"
	}
	return nil, nil, fmt.Errorf("%w %s %q in the namespace %s; write it as NAMESPACE/NAME", ErrNoObject, kinds, candidates[0].name, candidates[0].namespace)
}

func (r Resolver) podEnds(ctx context.Context, name objectName) (ends []End, err error) {
	pod, err := kubeapi.GetJSON[pod](ctx, r.API, name.path(), nil)
	if err != nil {
		return nil, err
	}
	if phase := pod.Status.Phase; len(pod.Status.PodIPs) == 0 || phase == "Succeeded" || phase == "Failed" {
		return nil, fmt.Errorf("the pod %s has no address: it is %s", name, strings.ToLower(phase))
	}
	for _, address := range pod.Status.PodIPs {
		ends = append(ends, End{Addr: address.IP, Pod: name.String(), Node: pod.Spec.NodeName})
	}
	return ends, nil
}
