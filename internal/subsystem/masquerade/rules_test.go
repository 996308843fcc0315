package masquerade

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"twill/internal/model"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

var prefix = netip.MustParsePrefix

func TestRuleset(t *testing.T) {
	t.Parallel()
	p := plan{
		families: [2]bool{true}, inNftables: [2]bool{true}, randomPorts: true, exempt: subnet.Networks{prefix("172.16.0.0/12")},
		node: model.Node{Networks: subnet.Networks{prefix("10.244.0.0/16")}, Subnets: [2]netip.Prefix{prefix("10.244.1.0/24")}},
	}
	const want = `set no-masquerade-ipv4 {
	type ipv4_addr; flags interval
	elements = { 172.16.0.0/12, 224.0.0.0/4 }
}
set pod-networks-ipv4 {
	type ipv4_addr; flags interval
	elements = { 10.244.0.0/16 }
}
chain forward {
	type filter hook forward priority -10;
	ct state & invalid != 0 ip saddr 10.244.1.0/24 ip daddr != @pod-networks-ipv4 ip daddr != @no-masquerade-ipv4 drop
}
chain masquerading {
	type nat hook postrouting priority 110;
	meta mark & 0x4000 != 0 return
	ip saddr @pod-networks-ipv4 ip daddr != @pod-networks-ipv4 ip daddr != @no-masquerade-ipv4 masquerade fully-random
	ip saddr != @pod-networks-ipv4 ip daddr @pod-networks-ipv4 ip daddr != 10.244.1.0/24 masquerade fully-random
}
`
	if diff := cmp.Diff(want, firewall.Build(p.describe).String()); diff != "" {
		t.Errorf("ruleset (-want +got):\n%s", diff)
	}
	if got := firewall.Build(plan{node: p.node}.describe).String(); got != "" {
		t.Errorf("with nothing to do, packets pass:\n%s", got)
	}
}
