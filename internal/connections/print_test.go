package connections

import (
	"net/netip"
	"strings"
	"testing"
)

func TestNoTwoRowsLookTheSame(t *testing.T) {
	to := func(addr, rule string, count uint64) Connection {
		return Connection{
			Source: End{Kind: Node, Name: "a"}, Destination: End{Kind: Pod, Namespace: "shop", Name: "db", Address: netip.MustParseAddr(addr)},
			Protocol: "ICMP", Verdict: Denied, Policies: []string{"Admin:apart"}, Rules: []string{rule}, Count: count,
		}
	}
	var table strings.Builder
	err := PrintTable(&table, Report{Connections: []Connection{to("10.244.1.2", "spec.ingress[0]", 1), to("10.244.1.3", "spec.ingress[1]", 2), to("fd00::2", "spec.ingress[0]", 4)}})
	const want = `SOURCE  DESTINATION  SERVICE  PORT  VERDICT  POLICY       RULE             COUNT
node a  shop/db      -        ICMP  DENIED   Admin:apart  spec.ingress[0]  5
node a  shop/db      -        ICMP  DENIED   Admin:apart  spec.ingress[1]  2
`
	if err != nil || table.String() != want {
		t.Errorf("got %v and:\n%s", err, &table)
	}
}
