//go:build kernels

package policy_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

// Debian's kernels have nftables' own queue statement, as most nodes do, and dummy devices.
func TestDomainNamesOnDebiansKernels(t *testing.T) {
	coredns := sandbox.Tool(t, "coredns")
	for _, kernel := range []vm.Kernel{vm.Linux61, vm.Linux612} {
		t.Run(fmt.Sprint(kernel), func(t *testing.T) {
			if !lab.Rerun(t, kernel) {
				tryRealResolvers(t, coredns)
			}
		})
	}
}

// tryRealResolvers runs CoreDNS behind its Service, and then also as NodeLocal DNSCache runs it.
func tryRealResolvers(t *testing.T, coredns string) {
	s := &dnsSite{site: newSite(t, 1, lab.Options{Families: lab.DualStack, KubeProxy: "iptables"})}
	node := s.nodes[0]
	s.server = s.addPod(0, asKubeDNS)
	s.Outside.ServeDNS(testZone, s.Outside.IPs...)
	serve := func(host *lab.Host, config string) {
		path := "/run/Corefile-" + host.Name
		host.WriteFile(path, config)
		server := host.Process(coredns, "-conf", path)
		server.Launch()
		server.WaitLog("CoreDNS-")
	}
	serve(s.server.Host, fmt.Sprintf(".:53 {\n forward . %s\n cache 30\n loadbalance\n}\n", s.Outside.IPs[0]))
	s.resolver = s.AddNamedService("kube-system", "kube-dns", lab.DNSPort, s.server).IPs
	s.allowMirror()
	pod := s.addBuild(0)
	if listing := node.Sh("nft list table inet twill-dns"); !strings.Contains(listing, "queue flags bypass to 29815") {
		t.Errorf("the rules do not use the statement:\n%s", listing)
	}

	n := 0
	ask := func(allowed bool, resolvers ...netip.Addr) {
		t.Helper()
		var probes []probe
		for _, resolver := range resolvers {
			for _, protocol := range lab.Protocols {
				for _, family := range lab.DualStack {
					n += 2
					s.lookUp(pod, protocol, resolver, fmt.Sprintf("c%d.packages.example.com.", n), family)
					probes = append(append(probes, s.https(pod, family, n, allowed)...), s.https(pod, family, n+1, false)...)
				}
			}
		}
		s.atOnce(probes)
	}
	ask(true, s.resolver...)

	node.Agent.Stop()
	ask(false, s.resolver[0])
	node.Sh(`rules=$(nft list table inet twill-dns) && echo "delete table inet twill-dns; $rules" | nft -f -`)
	node.Agent.Start()
	ask(true, s.resolver[0])

	node.Sh("ip link add nodelocaldns type dummy")
	s.addNodeLocalCache("nodelocaldns", nodeLocal, s.resolver[0])
	serve(node.Host, fmt.Sprintf(".:53 {\n bind %s %s\n cache 30\n forward . %s {\n force_tcp\n }\n}\n", nodeLocal, s.resolver[0], s.server.IPs[0]))
	pod.WaitDial("udp", netip.AddrPortFrom(nodeLocal, lab.EchoPort))
	ask(true, nodeLocal, s.resolver[0])
}
