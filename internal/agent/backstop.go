package agent

import (
	"net/netip"
	"net/url"
	"os"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/model"
)

// backstops returns the routes that keep traffic for absent pods off the default route.
func (a *Agent) backstops(node model.Node, plan model.NodePlan) []kernel.Route {
	var routes []kernel.Route
	others := a.otherAddresses(node)
	for _, network := range node.Networks {
		// Closing a network that machines or Services share would cut the node
		// off from them, unless the backend takes all of it anyway.
		taken := slices.ContainsFunc(plan.Routes, func(r kernel.Route) bool { return r.Dst == network })
		if !plan.RoutedElsewhere && (taken || !slices.ContainsFunc(others, network.Contains)) {
			routes = append(routes, kernel.Route{Dst: network, Type: kernel.Unreachable, Metric: kernel.LastResort})
		}
	}
	own := kernel.Route{Type: kernel.Unreachable, Metric: kernel.LastResort - 1}
	if a.options.Blackhole {
		own.Type = kernel.Blackhole
	}
	for _, family := range node.Families() {
		own.Dst = node.Subnets[family]
		if a.options.Blackhole || !slices.ContainsFunc(routes, func(r kernel.Route) bool { return r.Dst.Overlaps(own.Dst) }) {
			routes = append(routes, own)
		}
	}
	return routes
}

// otherAddresses returns some addresses that the node needs, and that are not pods'.
func (a *Agent) otherAddresses(node model.Node) []netip.Addr {
	others := a.peers.SampleAddresses(peersAsked)
	for _, underlay := range node.Underlay {
		others = append(others, underlay.Address)
	}
	for _, route := range a.kernel.Host().Routes {
		others = append(others, route.Via)
	}
	// The first is a Service's, and so stands for all of them.
	servers := []string{os.Getenv("KUBERNETES_SERVICE_HOST")}
	if a.options.Kubernetes != nil {
		if server, err := url.Parse(a.options.Kubernetes.Host); err == nil {
			servers = append(servers, server.Hostname())
		}
	}
	for _, server := range servers {
		if addr, err := netip.ParseAddr(server); err == nil {
			others = append(others, addr)
		}
	}
	return others
}
