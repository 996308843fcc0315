package firewall_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"twill/internal/flannel"
	"twill/internal/lab"
	"twill/internal/linux/nft"
	"twill/subnet"
)

// flannels write the rules that Flannel leaves on a node, so that tests need no flanneld.
var flannels = map[string]func(*lab.Cluster, *lab.Node){
	"iptables-nft":    inIptables("nft", currentRules),
	"iptables-legacy": inIptables("legacy", currentRules),
	"v0.16.1":         inIptables("legacy", strings.NewReplacer(" MASQ ", " ", " FWD ", " ").Replace(chainlessRules)),
	"v0.16.3":         inIptables("nft", strings.Replace(chainlessRules, "MULTICAST MASQ", `MULTICAST -m comment --comment "flannel masq"`, 1)),
	"v0.19":           inIptables("nft", chainlessRules),
	"nftables":        inNftables,
}

const currentRules = `*nat
:FLANNEL-POSTRTG -
-A POSTROUTING MASQ -j FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 MASQ -j RETURN
-A FLANNEL-POSTRTG -s LOCAL -d PODS MASQ -j RETURN
-A FLANNEL-POSTRTG -s PODS -d LOCAL MASQ -j RETURN
-A FLANNEL-POSTRTG ! -s PODS -d LOCAL MASQ -j RETURN
-A FLANNEL-POSTRTG -s PODS ! -d MULTICAST MASQ -j MASQUERADE --random-fully
-A FLANNEL-POSTRTG ! -s PODS -d PODS MASQ -j MASQUERADE --random-fully
COMMIT
*filter
:FLANNEL-FWD -
-A FORWARD FWD -j FLANNEL-FWD
-A FLANNEL-FWD -s PODS FWD -j ACCEPT
-A FLANNEL-FWD -d PODS FWD -j ACCEPT
COMMIT
`

const chainlessRules = `*nat
-A POSTROUTING -s PODS -d PODS MASQ -j RETURN
-A POSTROUTING -s PODS ! -d MULTICAST MASQ -j MASQUERADE --random-fully
-A POSTROUTING ! -s PODS -d LOCAL MASQ -j RETURN
-A POSTROUTING ! -s PODS -d PODS MASQ -j MASQUERADE --random-fully
COMMIT
*filter
-A FORWARD -s PODS FWD -j ACCEPT
-A FORWARD -d PODS FWD -j ACCEPT
COMMIT
`

const nftablesRules = `table IP flannel-VERSION {
	chain postrtg {
		type nat hook postrouting priority srcnat
		meta mark 0x4000 return
		IP saddr LOCAL IP daddr PODS return
		IP saddr PODS IP daddr LOCAL return
		IP saddr != LOCAL IP daddr PODS return
		IP saddr PODS IP daddr != MULTICAST masquerade fully-random
		IP saddr != PODS IP daddr PODS masquerade fully-random
	}
	chain forward {
		type filter hook forward priority filter
		IP saddr PODS accept
		IP daddr PODS accept
	}
}
`

func fillIn(rules string, c *lab.Cluster, node *lab.Node, family lab.Family) string {
	return strings.NewReplacer(
		" MASQ ", ` -m comment --comment "flanneld masq" `, " FWD ", ` -m comment --comment "flanneld forward" `,
		"PODS", c.Network(family).String(), "LOCAL", node.PodCIDRs[family].String(), "MULTICAST", [...]string{"224.0.0.0/4", "ff00::/8"}[family],
		"IP ", [...]string{"ip ", "ip6 "}[family], "VERSION", strings.ToLower(family.String()),
	).Replace(rules)
}

func inIptables(flavor, rules string) func(*lab.Cluster, *lab.Node) {
	return func(c *lab.Cluster, node *lab.Node) {
		for _, family := range c.Options.Families {
			node.Sh("%s-%s-restore -w --noflush <<END\n%sEND", [...]string{"iptables", "ip6tables"}[family], flavor, fillIn(rules, c, node, family))
		}
	}
}

func inNftables(c *lab.Cluster, node *lab.Node) {
	for _, family := range c.Options.Families {
		node.Sh("nft -f - <<END\n%sEND", fillIn(nftablesRules, c, node, family))
	}
}

// hasTakenOver asks what `twill uninstall --to-flannel` waits for.
func hasTakenOver(node *lab.Node) (verdict error) {
	text, _ := node.ReadFile(lab.SubnetEnvPath) // Without one, it does not parse.
	onNode(node, func(conn *nft.Conn) error {
		env, err := subnet.ParseEnv([]byte(text))
		verdict = flannel.HasTakenOver(conn, env, [2]bool{true, true})
		return err
	})
	return verdict
}

func TestTheseAreFlannelsRules(t *testing.T) {
	lab.NeedFlannel(t)
	t.Parallel()
	for _, name := range []string{"iptables-nft", "nftables"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack, Flannel: true, NetConf: fmt.Sprintf(`{"EnableNFTables": %t}`, name == "nftables")})
			upstream, copied := c.AddNode(), c.AddNode(lab.NodeOptions{Stopped: true})
			copied.PodCIDRs = upstream.PodCIDRs
			flannels[name](c, copied)
			const list = "(iptables-nft-save; ip6tables-nft-save; nft list ruleset ip; nft list ruleset ip6) 2>&1 | grep -E '^-A|return$|accept$|fully-random$' | grep -v counter | sort"
			lab.Eventually(t, func() error {
				if got := copied.Sh(list); got == "" || got != upstream.Sh(list) {
					return fmt.Errorf("rules (-flanneld +ours):\n%s", cmp.Diff(upstream.Sh(list), got))
				}
				return nil
			})
		})
	}
}
