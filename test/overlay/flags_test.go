package overlay

import (
	"net/netip"
	"strings"
	"testing"

	"twill/internal/lab"
)

// Each node has two NICs, and each is told in another way to use the second.
func TestInterfaceIsChosenByFlagOrVariable(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	second := c.AddSegment()
	ways := []lab.NodeOptions{
		{Flags: []string{"--iface=absent0", "-iface", "eth1", "--iface=eth0"}},
		{Flags: []string{"--iface=" + second.Addr(lab.IPv4, 12).String()}},
		{Flags: []string{`--iface-regex=^192\.168\.51\.`}},
		{Flags: []string{"--iface-can-reach=" + second.Gateway(lab.IPv4).String()}},
		{Env: []string{"FLANNELD_IFACE=eth1", "FLANNELD_PUBLIC_IP="}},
		{Env: []string{"FLANNELD_IFACE=eth0"}, Flags: []string{"--iface=eth1"}},
	}
	var nodes []*lab.Node
	for _, options := range ways {
		options.Stopped = true
		n := c.AddNode(options)
		second.Plug(n, "eth1")
		n.Agent.Launch()
		nodes = append(nodes, n)
	}
	for i, n := range nodes {
		n.Agent.WaitReady()
		want(t, n.Name+"'s public-ip", n.Annotation("public-ip"), second.Addr(lab.IPv4, 11+i).String())
		want(t, n.Name+"'s public-ipv6", n.Annotation("public-ipv6"), second.Addr(lab.IPv6, 11+i).String())
	}
	c.API.Cut()
	for _, n := range nodes {
		n.Sh("ip link set eth0 down")
	}
	podsOn(t, nodes...)
}

// The second node is behind one-to-one NAT, as a machine in a cloud is.
func TestPublicAddressBehindNAT(t *testing.T) {
	t.Parallel()
	public := map[lab.Family]netip.Addr{lab.IPv4: netip.MustParseAddr("203.0.113.7"), lab.IPv6: netip.MustParseAddr("2001:db8::7")}
	for name, options := range map[string]lab.NodeOptions{
		"flags": {Flags: []string{"--public-ip=203.0.113.7", "--public-ipv6=2001:db8::7"}},
		"annotations": {Annotations: map[string]string{
			"flannel.alpha.coreos.com/public-ip-overwrite":   "203.0.113.7",
			"flannel.alpha.coreos.com/public-ipv6-overwrite": "2001:db8::7",
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack})
			options.Segment = c.AddSegment()
			plain, hidden := c.AddNode(), c.AddNode(options)
			for family, ip := range map[lab.Family]string{lab.IPv4: "ip", lab.IPv6: "ip6"} {
				c.Outside.Sh(`nft 'add table %[1]s nat
					add chain %[1]s nat in { type nat hook prerouting priority dstnat; }
					add chain %[1]s nat out { type nat hook postrouting priority srcnat; }
					add rule %[1]s nat in %[1]s daddr %[2]s dnat to %[3]s
					add rule %[1]s nat out %[1]s saddr %[3]s snat to %[2]s'`, ip, public[family], hidden.IP(family))
			}
			want(t, "public-ip", hidden.Annotation("public-ip"), public[lab.IPv4].String())
			want(t, "public-ipv6", hidden.Annotation("public-ipv6"), public[lab.IPv6].String())
			podsOn(t, plain, hidden)
		})
	}
}

func TestPluginMasqueradesWhenTheAgentDoesNot(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Flags: []string{"--ip-masq=false"}})
	n := c.AddNode()
	want(t, "FLANNEL_IPMASQ", n.SubnetEnv()["FLANNEL_IPMASQ"], "false")
	wantSource(t, n.AddPod().Host, c.Outside.Echo(lab.IPv4), n.IP(lab.IPv4))
}

func TestFilesGoWhereFlagsSay(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	n := c.AddNode(lab.NodeOptions{
		Stopped: true, Flags: []string{"--net-config-path=/etc/other.json"}, Env: []string{"FLANNELD_SUBNET_FILE=/run/other/env"},
	})
	n.WriteFile("/etc/other.json", "\ufeff{\r\n\"network\": \"10.244.0.0/17\",\r\n\"Netvork\": 1}\r\n")
	n.Agent.Start()
	if env := n.Run("cat", "/run/other/env"); !strings.Contains(env, "FLANNEL_NETWORK=10.244.0.0/17\n") {
		t.Errorf("it wrote:\n%s", env)
	}
	want(t, "the number of variables at the default path", len(n.SubnetEnv()), 0)
	if log := n.Agent.Log(); !lineWith(log, "WARN", "Netvork", "Network") {
		t.Errorf("no warning names the unknown key and the nearest known one:\n%s", log)
	}
}
