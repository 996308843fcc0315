package etcd

import (
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"twill/subnet"
)

func TestNamesAreFlannels(t *testing.T) {
	v4, v6 := netip.MustParsePrefix("10.5.1.0/24"), netip.MustParsePrefix("fd00:0:0:1::/64")
	for name, held := range map[string]subnets{
		"10.5.1.0-24": {v4}, "10.5.1.0-24&fd00:0:0:1::-64": {v4, v6}, "0.0.0.0-0&fd00:0:0:1::-64": {subnet.IPv6: v6},
	} {
		if got, ok := parseName(name); !ok || got != held || formatName(held) != name {
			t.Errorf("%s reads as %v, and %v is written %s", name, got, held, formatName(held))
		}
	}
	for _, name := range []string{"", "node-a", "10.5.1.0", "10.5.1.7-24", "10.5.1.0-24&10.5.2.0-24", "10.5.1.0-24&", "0.0.0.0-0"} {
		if parseLease(name, []byte("{}")).Defect == "" {
			t.Errorf("%q was taken for a subnet", name)
		}
	}
}

func TestValuesAreFlannels(t *testing.T) {
	claim := subnet.Claim{Backend: "vxlan"}
	claim.Endpoints[subnet.IPv4] = subnet.Endpoint{PublicIP: netip.MustParseAddr("192.0.2.3"), Data: `{"VNI":1,"VtepMAC":"02:00:00:00:00:03"}`}
	const want = `{"PublicIP":"192.0.2.3","PublicIPv6":null,"BackendType":"vxlan","BackendData":{"VNI":1,"VtepMAC":"02:00:00:00:00:03"}}`
	if got, err := formatValue(claim); err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
	if saved := "\uFEFF" + want + "\r\n"; !holds(parseLease("10.5.1.0-24", []byte(saved)), claim) {
		t.Errorf("%q does not hold the claim", saved)
	}
}

func TestALeaseWithAnyValueKeepsItsSubnet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		value := rapid.OneOf(rapid.String(), rapid.StringMatching(`\{"PublicIP(v6)?":(null|1|"[0-9a-f.:]{0,9}")\}`)).Draw(t, "value")
		if got := parseLease("10.5.1.0-24", []byte(value)).Subnets()[subnet.IPv4]; got.String() != "10.5.1.0/24" {
			t.Fatalf("got %s", got)
		}
	})
}
