package cni_test

import (
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

func TestBridgeVLANs(t *testing.T) {
	t.Parallel()
	if _, err := sandbox.NewNet(t).Exec("ip", "link", "add", "probe", "type", "bridge", "vlan_filtering", "1"); err != nil && vm.Rerun(t, vm.Linux61) {
		return
	}
	n := newNode(t)
	add := func(keys string) *pod {
		t.Helper()
		n.use(bridgeWith(keys + `, "ipam": {"type": "host-local", "subnet": "10.9.0.0/24"}`))
		p := n.addPod()
		must(t, p.check())
		return p
	}
	vlansOf := func(p *pod) string {
		_, table, _ := strings.Cut(n.Sh("bridge -compressvlans vlan show dev %s", p.veth()), p.veth())
		return strings.Join(strings.Fields(table), " ")
	}
	a, b := add(`"vlan": 10, "isGateway": true`), add(`"vlan": 10, "isGateway": true, "preserveDefaultVlan": true`)
	apart, trunk := add(`"vlan": 20`), add(`"vlanTrunk": [{"id": 10}, {"minID": 30, "maxID": 32}]`)
	wantEqual(t, "an access port's VLANs", vlansOf(a), "10 PVID Egress Untagged")
	wantEqual(t, "the VLANs with the default", vlansOf(b), "1 Egress Untagged 10 PVID Egress Untagged")
	wantEqual(t, "a trunk's VLANs", vlansOf(trunk), "1 PVID Egress Untagged 10 30-32")
	wantEqual(t, "the gateway", a.result.Interfaces[3].Name, "br0.10")

	a.WaitDial("tcp", b.Echo(lab.IPv4))
	n.WaitDial("tcp", a.Echo(lab.IPv4))
	wantNoAnswer(t, a.Host, "tcp", apart.Echo(lab.IPv4))

	// In a virtual machine, this is the chance to try the tables on an older kernel.
	p := n.newPod()
	p.mustCall("ADD")
	n.WaitDial("tcp", localhost(8080))
	p.mustCall("DEL")
}
