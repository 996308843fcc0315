package domains

import (
	"net/netip"
	"testing"
	"time"

	"twill/internal/subsystem/policy"
)

func TestAPodsAddressesAreBoundedAndThoseInUseStay(t *testing.T) {
	t.Parallel()
	trims := 0
	r := &registry{grace: time.Minute, trimDue: func() { trims++ }}
	p := &pod{addresses: []netip.Addr{netip.MustParseAddr("10.244.0.2")}, domains: []policy.Domain{"example.com"}, grants: map[grantKey]grant{}}
	found := resolution{names: []string{"example.com"}, ttl: time.Minute}
	for n := range maxGrants + 7 {
		found.addresses = append(found.addresses, netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}))
	}
	if r.allow(p, found, newEdit()); len(p.grants) != maxGrants || r.refused != 7 || trims != 1 {
		t.Fatalf("%d addresses are kept and %d refused, with %d calls for a trim", len(p.grants), r.refused, trims)
	}

	used := map[netip.Addr]bool{}
	for _, addr := range found.addresses[:100] {
		used[addr] = true
	}
	if p.trim(used, time.Now().Add(time.Second), newEdit()); len(p.grants) != trimTo {
		t.Errorf("a trim leaves %d addresses", len(p.grants))
	}
	for addr := range used {
		if _, kept := p.grants[grantKey{p.domains[0].Tag(), addr}]; !kept {
			t.Fatalf("%s went, though a connection to it is open", addr)
		}
	}
}
