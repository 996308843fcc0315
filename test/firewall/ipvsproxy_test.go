//go:build ipvs

package firewall_test

import (
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

func TestHostPortsAndTheTunnelInIPVSMode(t *testing.T) {
	sandbox.Tool(t, "ipset")
	if lab.Rerun(t, vm.Linux61) {
		return
	}
	c := lab.New(t, lab.Options{KubeProxy: "ipvs"})
	nodes := c.AddNodes(2)
	home, away := nodes[0], nodes[1]
	client, server := home.AddPod(), away.AddPod()
	wantEgress(t, c, client)

	// A host port has the same number as a Service's port.
	home.AddPod(lab.PodOptions{Ports: []corev1.ContainerPort{{ContainerPort: 80, HostPort: 443, Protocol: corev1.ProtocolTCP}}})
	server.Sh(`nft 'add table ip seen; add chain ip seen in { type filter hook input priority 0; }; add rule ip seen in tcp dport 443 counter'`)
	server.Serve(443)
	https := c.AddService(443, server)
	wantSource(t, client.Host, https.Addr(lab.IPv4), client.IP(lab.IPv4))
	if seen := server.Sh("nft list table ip seen"); strings.Contains(seen, "packets 0 ") {
		t.Errorf("the host port answered for the Service:\n%s", seen)
	}
	if source := c.Outside.WaitDial("tcp", netip.AddrPortFrom(home.IP(lab.IPv4), 443)); source != c.Outside.IP(lab.IPv4) {
		t.Errorf("the host port saw %s", source)
	}

	// A Service leads to a node's end of the tunnel, once IPVS is known to serve it.
	server.Serve(vxlanPort)
	tunnel := c.AddService(vxlanPort, server)
	client.WaitDial("udp", tunnel.Addr(lab.IPv4))
	slices := c.Kube.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault)
	slice, err := slices.Get(t.Context(), tunnel.Name+"-ipv4", metav1.GetOptions{})
	if err == nil {
		slice.Endpoints = []discoveryv1.Endpoint{{Addresses: []string{away.IP(lab.IPv4).String()}}}
		_, err = slices.Update(t.Context(), slice, metav1.UpdateOptions{})
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, node := range nodes {
		waitOutput(t, node, "ipvsadm -Ln", tunnelOf(away.IP(lab.IPv4)).String(), true)
	}
	intrude(t, client.Host, server, client.IP(lab.IPv4), tunnel.Addr(lab.IPv4)).wantDropped(server, home, podDrops)
	intrude(t, client.Host, server, client.IP(lab.IPv4), tunnel.Via(away, lab.IPv4)).wantDropped(server, away, podDrops)
	intrude(t, c.Outside, server, c.Outside.IP(lab.IPv4), tunnel.Via(home, lab.IPv4)).wantDropped(server, home, strangerDrops)
}
