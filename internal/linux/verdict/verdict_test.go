package verdict_test

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"twill/internal/lab/sandbox"
	"twill/internal/linux/nft"
	"twill/internal/linux/verdict"
	"twill/internal/linux/xtables"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// Each holds a piece of a rule for nft, and for iptables.
var (
	known = [][2]string{
		{"", ""}, {"ip daddr 127.0.0.0/8", "-d 127.0.0.0/8"}, {"ip saddr != 127.0.0.1", "! -s 127.0.0.1/32"},
		{"udp dport { 9, 53 }", "-p udp -m multiport --dports 9,53"}, {"udp dport 10-20", "-p udp --dport 10:20"},
		{`oifname "eth*"`, "-o eth+"}, {"ct state new", "-m conntrack --ctstate NEW"},
	}
	unknown = [][2]string{
		{"ip ttl > 5", "-m ttl --ttl-gt 5"}, {"ip ttl < 5", "-m ttl --ttl-lt 5"}, {"meta length > 999", "-m length --length 999:9999"},
		{"udp sport > 1023", "-p udp --sport 1024:65535"}, {"ip daddr 127.0.0.1 rt mtu > 99", "-m addrtype --src-type LOCAL"},
	}
	verdicts = [][2]string{{"accept", "-j ACCEPT"}, {"drop", "-j DROP"}, {"return", "-j RETURN"}, {"jump inner", "-j inner"}, {"goto inner", "-g inner"}}
)

// The kernel refuses a send that its output hook drops, so there is nothing to wait for.
func TestASureVerdictIsTheKernels(t *testing.T) {
	ns := sandbox.Isolate(t)
	ns.Sh("ip link set lo up")
	conn, err := nft.Open()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	socket, err := net.ListenUDP("udp4", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	packet := verdict.Packet{
		Point: nft.Output, Protocol: unix.IPPROTO_UDP, Out: "lo", Source: netip.MustParseAddrPort("127.0.0.1:0"), Dest: netip.MustParseAddrPort("127.0.0.1:9"),
	}
	rapid.Check(t, func(t *rapid.T) {
		matches, allKnown := known, rapid.Bool().Draw(t, "all known")
		if !allKnown {
			matches = slices.Concat(unknown, known)
		}
		policy := rapid.SampledFrom([]string{"accept", "drop"}).Draw(t, "policy")
		script := "flush ruleset; add table ip t; add chain ip t inner; add chain ip t OUTPUT { type filter hook output priority 0; policy " + policy + "; }; "
		listing := map[string][]string{"OUTPUT": {"-P OUTPUT " + strings.ToUpper(policy)}}
		for _, chain := range []string{"inner", "OUTPUT"} {
			for range rapid.IntRange(0, 3).Draw(t, "rules") {
				match := rapid.SampledFrom(matches).Draw(t, "match")
				action := rapid.SampledFrom(verdicts[:map[string]int{"inner": 3, "OUTPUT": 5}[chain]]).Draw(t, "verdict")
				script += "add rule ip t " + chain + " " + match[0] + " " + action[0] + "; "
				listing[chain] = append(listing[chain], "-A "+chain+" "+match[1]+" "+action[1])
			}
		}
		ns.Run("nft", script)
		_, sendErr := socket.WriteToUDPAddrPort(nil, packet.Dest)

		refusals, err := verdict.InNftables(conn, packet, func(nft.ID, string) bool { return false })
		var native *verdict.Refusal
		if len(refusals) > 0 {
			native = &refusals[0]
		}
		listed, _ := verdict.InIptables(xtables.Flavor{}, func(chain string) (xtables.Chain, error) { return xtables.ParseChain(listing[chain]), nil }, packet)
		for _, refusal := range []*verdict.Refusal{native, listed} {
			if sure := refusal == nil || refusal.DependsOn == ""; err != nil || sure && (refusal != nil) != (sendErr != nil) || !sure && allKnown {
				t.Fatalf("simulated %#v (%v), and the kernel says %v, under %s", refusal, err, sendErr, script)
			}
		}
	})
}
