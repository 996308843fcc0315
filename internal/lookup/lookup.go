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

	"twill/internal/finding"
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

// An End is one end of a connection.
type End struct {
	Addr netip.Addr `json:"address"`
	// Pod is NAMESPACE/NAME, and Node a Node's name. Either may be unknown.
	Pod  string `json:"pod,omitempty"`
	Node string `json:"node,omitempty"`
}

func (e End) String() string {
	if e.Pod == "" {
		return e.Addr.String()
	}
	return fmt.Sprintf("%s (%s)", e.Pod, e.Addr)
}

// A Target is where packets go after any Service's translation.
type Target struct {
	End
	Port Port `json:"port"`
}

// A Plan is what a Query comes to.
type Plan struct {
	Source End `json:"source"`
	// Service is NAMESPACE/NAME if the destination is one. Via is then the
	// address and port that kube-proxy translates, unless the Service is headless.
	Service string   `json:"service,omitempty"`
	Via     *Target  `json:"via,omitempty"`
	Targets []Target `json:"targets"`
	// Fault says why the Service leads nowhere.
	Fault string `json:"fault,omitempty"`
	// Unknown says what the lookup could not find out.
	Unknown string `json:"unknown,omitempty"`
	// SourceChanges says that the targets see another source address than Source's.
	SourceChanges bool `json:"sourceChanges,omitempty"`
}

func (t Target) String() string { return fmt.Sprintf("%s %s", t.End, t.Port) }

// Report says what the lookup found of a Service, as the first steps of a trace.
func (p Plan) Report() (report finding.Report) {
	const check = "service"
	if p.Fault != "" {
		report = append(report, finding.Check{Check: check, Faults: []string{p.Fault}})
	} else if p.Service != "" && len(p.Targets) > 0 {
		report = append(report, finding.Check{Check: check, Found: fmt.Sprintf("%s leads to its endpoints (%d)", p.Service, len(p.Targets))})
	}
	if p.Unknown != "" {
		report = append(report, finding.Check{Check: check, Unknown: p.Unknown})
	}
	return report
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

// followAddress plans for a destination that may turn out to be a Service's.
func (r Resolver) followAddress(ctx context.Context, source End, dest Target, port string) (Plan, error) {
	plan := Plan{Source: source, Targets: []Target{dest}}
	// A pod on the host's network sends from whichever address the route picks.
	_, sourceIsPod := r.Locate(source.Addr)
	plan.SourceChanges = source.Pod != "" && !sourceIsPod
	if _, isPod := r.Locate(dest.Addr); isPod {
		return plan, nil
	}
	service, err := r.serviceAt(ctx, dest)
	switch {
	case errors.Is(err, ErrNoKubernetes), err == nil && service == nil:
		return plan, nil
	case err != nil:
		plan.Unknown = fmt.Sprintf("cannot tell whether %s is a Service's address: %v", dest.Addr, err)
		return plan, nil
	case slices.Contains(service.Spec.ClusterIPs, dest.Addr.String()):
		return r.followService(ctx, service, []End{source}, port)
	}
	// It is an external address or a node port, where kube-proxy hides the source.
	if i := slices.IndexFunc(service.Spec.Ports, func(p servicePort) bool { return dest.Node != "" && p.nodePort() == dest.Port }); i >= 0 {
		port = service.Spec.Ports[i].port().String()
	}
	plan, err = r.followService(ctx, service, []End{source}, port)
	plan.Via, plan.SourceChanges = nil, true
	plan.Unknown = fmt.Sprintf("the way through %s, an outer address of the Service, is not followed", dest.Addr)
	return plan, err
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
