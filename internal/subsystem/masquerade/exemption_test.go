package masquerade

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"twill/internal/linux/xtables"
	"twill/subnet"
)

var prefix = netip.MustParsePrefix

// listing reads chains from the lines of `iptables -S`.
func listing(lines ...string) xtables.Reader {
	return func(name string) (xtables.Chain, error) {
		var own []string
		for _, line := range lines {
			if strings.Fields(line)[1] == name {
				own = append(own, line)
			}
		}
		if len(own) == 0 {
			return xtables.Chain{}, errors.New("no such chain")
		}
		return xtables.ParseChain(own), nil
	}
}

func TestExemptions(t *testing.T) {
	t.Parallel()
	read := listing(
		"-P POSTROUTING ACCEPT",
		"-A POSTROUTING -j KUBE-POSTROUTING",
		"-A POSTROUTING -d 172.20.0.0/16 -j ACCEPT",
		"-A POSTROUTING -o wg0 -j RETURN",
		"-A POSTROUTING -s 192.168.122.0/24 -d 172.21.0.0/16 -j RETURN",
		"-A POSTROUTING -m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT",
		"-A POSTROUTING -j LOGGING",
		`-A POSTROUTING -m comment --comment "flanneld masq" -j FLANNEL-POSTRTG`,
		"-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN",
		"-A KUBE-POSTROUTING -j MASQUERADE",
		"-A IP-MASQ-AGENT -d 169.254.0.0/16 -j RETURN",
		"-A IP-MASQ-AGENT -d 10.244.0.0/16 -j RETURN",
		"-A IP-MASQ-AGENT -d 192.168.7.0/24 -j RETURN",
		"-A IP-MASQ-AGENT -j MASQUERADE",
		"-A LOGGING -d 172.22.0.0/16 -j RETURN",
		"-A FLANNEL-POSTRTG -d 172.23.0.0/16 -j RETURN",
		`-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -m comment --comment "flanneld masq" -j RETURN`,
		`-A FLANNEL-POSTRTG -s 10.244.0.0/16 -m comment --comment "flanneld masq" -j MASQUERADE`,
	)
	found, err := findExemptions(xtables.Flavor{}, read, subnet.Networks{prefix("10.244.0.0/16")}, subnet.Networks{prefix("192.168.0.0/16")})
	want := []Exemption{
		{prefix("172.20.0.0/16"), "iptables-nft -t nat -A POSTROUTING -d 172.20.0.0/16 -j ACCEPT"},
		{Rule: "iptables-nft -t nat -A POSTROUTING -o wg0 -j RETURN"},
		{prefix("169.254.0.0/16"), "iptables-nft -t nat -A IP-MASQ-AGENT -d 169.254.0.0/16 -j RETURN"},
		{prefix("172.23.0.0/16"), "iptables-nft -t nat -A FLANNEL-POSTRTG -d 172.23.0.0/16 -j RETURN"},
	}
	if diff := cmp.Diff(want, found, cmp.Comparer(func(a, b Exemption) bool { return a == b })); diff != "" || err != nil {
		t.Errorf("error %v, exemptions (-want +got):\n%s", err, diff)
	}
}
