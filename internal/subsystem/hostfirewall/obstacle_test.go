package hostfirewall

import (
	"net/netip"
	"strings"
	"testing"

	"twill/internal/model"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"twill/internal/lab/nfttest"
	"twill/internal/lab/sandbox"
	"twill/subnet"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix

	exampleNode = model.Node{
		Networks: subnet.Networks{prefix("10.244.0.0/16")},
		Subnets:  [2]netip.Prefix{prefix("10.244.1.0/24")},
		Underlay: [2]model.Underlay{{Interface: "eth0", Index: 2, Address: addr("192.168.0.1"), Public: addr("192.168.0.1")}},
	}
	examplePeer = subnet.Lease{Name: "peer", Endpoints: [2]subnet.Endpoint{{Subnet: prefix("10.244.2.0/24"), PublicIP: addr("192.168.0.2")}}}
	vxlan       = model.Tunnel{Device: "flannel.1", Protocol: unix.IPPROTO_UDP, Port: 8472, VXLAN: true, VNI: 1}
)

// firewalld has the shape of that program's table, with room for a test's changes.
const firewalld = `nft -f - <<END
table inet firewalld {
	chain trusted { accept; }
	chain public_in { tcp dport 22 accept; meta l4proto { icmp, ipv6-icmp } accept; }
	chain public_forward { }
	chain in_zones { iifname vmap { "eth0" : goto public_in }; }
	chain forward_zones { goto public_forward; }
	chain filter_INPUT {
		type filter hook input priority 10
		ct state { established, related } accept; ct status dnat accept; iifname "lo" accept; ct state invalid drop
		jump in_zones
		reject with icmpx admin-prohibited
	}
	chain filter_FORWARD {
		type filter hook forward priority 10
		ct state established,related accept
		jump forward_zones
		reject with icmpx admin-prohibited
	}
}
END
`

func TestObstacles(t *testing.T) {
	t.Parallel()
	const (
		egress    = "IPv4 traffic from pods to the outside"
		outgoing  = "IPv4 traffic from pods to other nodes' pods"
		incoming  = "IPv4 traffic from other nodes' pods to pods"
		tunnelIn  = "the IPv4 tunnel from other nodes"
		tunnelOut = "the IPv4 tunnel to other nodes"
		dropInput = "nft 'add table ip host; add chain ip host in { type filter hook input priority 0; policy drop; }'\n"
	)
	for name, test := range map[string]struct {
		setup   string
		refused []string
		says    string
	}{
		"no firewall": {setup: "true"},
		"firewalld": {
			firewalld, []string{egress, outgoing, incoming, tunnelIn},
			"chain filter_FORWARD in nftables table inet firewalld refuses " + egress + "; run `firewall-cmd --permanent --zone=trusted --add-source=10.244.0.0/16",
		},
		"firewalld trusts pods": {
			firewalld + "nft insert rule inet firewalld forward_zones ip saddr 10.244.0.0/16 goto trusted",
			[]string{tunnelIn}, "--add-port=8472/udp",
		},
		"firewalld cured": {setup: firewalld + `nft 'insert rule inet firewalld forward_zones ip saddr { 10.0.0.0/24, 10.244.0.0/16 } goto trusted
			add rule inet firewalld public_in udp dport 8000-9000 ct state { new, untracked } accept'`},
		"policy":            {dropInput, []string{tunnelIn}, "the policy of chain in in nftables table ip host refuses " + tunnelIn + "; accept UDP port 8472 from the nodes there"},
		"other ranges":      {dropInput + "nft 'add rule ip host in ip saddr { 10.0.0.0/8, 192.168.0.0/31 } accept'", []string{tunnelIn}, ""},
		"concatenation":     {setup: dropInput + "nft 'add rule ip host in ip saddr . udp dport { 192.168.0.0/24 . 8000-9000 } accept'"},
		"one field outside": {dropInput + "nft 'add rule ip host in ip saddr . udp dport { 192.168.0.0/24 . 1-99 } accept'", []string{tunnelIn}, ""},
		"twill's own":       {setup: strings.ReplaceAll(dropInput, "host", "twill-policy")},
		"iptables-nft": {
			"iptables-nft -N out; iptables-nft -A OUTPUT -o eth+ -j out; iptables-nft -A out -p udp -m multiport --dports 53,8400:8500 -j REJECT",
			[]string{tunnelOut}, "rule `-p udp -m multiport --dports 53,8400:8500 -j REJECT --reject-with icmp-port-unreachable` of chain out in iptables-nft",
		},
		"iptables-legacy": {
			`iptables-legacy -w -P FORWARD DROP; iptables-legacy -w -A FORWARD -j LOG
			iptables-legacy -w -A FORWARD -s 10.244.0.0/16 ! -i flannel.1 -m conntrack --ctstate NEW -j ACCEPT`,
			[]string{incoming}, "the policy of chain FORWARD in iptables-legacy",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ns, conn := nfttest.Isolate(t)
			ns.Sh("%s", test.setup)
			obstacles, err := findObstacles(conn, exampleNode, []model.Tunnel{vxlan}, examplePeer)
			if err != nil {
				t.Fatal(err)
			}
			var refused []string
			said := ""
			for _, obstacle := range obstacles {
				refused, said = append(refused, obstacle.Traffic), said+obstacle.String()+"\n"
			}
			if diff := cmp.Diff(test.refused, refused); diff != "" || !strings.Contains(said, test.says) {
				t.Errorf("refused (-want +got):\n%s\nwant %q in:\n%s", diff, test.says, said)
			}
		})
	}
}
