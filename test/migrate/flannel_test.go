package migrate_test

import (
	"fmt"
	"net/netip"
	"strings"

	"twill/internal/lab"
	"twill/subnet"
)

// This file plays Flannel, for the vxlan and host-gw backends: it lays out what
// Flannel's agent and plugin leave on a node, and reuses what is there as they do.

var (
	devices  = [...]string{"flannel.1", "flannel-v6.1"}
	iptables = [...]string{"iptables", "ip6tables"}
)

func (c *cluster) isVXLAN() bool { return c.Options.Backend != "host-gw" }

func (c *cluster) podMTU() int {
	if c.isVXLAN() {
		return 1450
	}
	return 1500
}

func (k *kubelet) podSubnet(family lab.Family) netip.Prefix { return k.PodCIDRs[family] }

func (k *kubelet) mac(family lab.Family) string {
	return fmt.Sprintf("0e:00:00:00:%02x:%02x", int(family), k.IP(lab.IPv4).As4()[3])
}

func (k *kubelet) playFlannel() {
	c := k.c
	env := fmt.Sprintf("FLANNEL_MTU=%d\nFLANNEL_IPMASQ=true\n", c.podMTU())
	annotate := func(name, value string) {
		k.Patch(`{"metadata": {"annotations": {"flannel.alpha.coreos.com/%s": %q}}}`, name, value)
	}
	for _, family := range c.Options.Families {
		own, data := k.podSubnet(family), "null"
		if c.isVXLAN() {
			k.Sh(`ip link show %[1]s || ip link add %[1]s address %[2]s mtu 1450 up type vxlan id 1 local %[3]s dev eth0 dstport 8472 nolearning
				ip address replace %[4]s dev %[1]s`, devices[family], k.mac(family), k.IP(family), subnet.Host(own.Addr()))
			data = fmt.Sprintf(`{"VNI":1,"VtepMAC":"%s"}`, k.mac(family))
		}
		k.Sh(`%[1]s-save | grep -q FLANNEL-FWD || %[1]s-restore --noflush <<RULES
*nat
:FLANNEL-POSTRTG - [0:0]
-A POSTROUTING -m comment --comment "flanneld masq" -j FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -s %[2]s -d %[2]s -m comment --comment "flanneld masq" -j RETURN
-A FLANNEL-POSTRTG -s %[2]s -m comment --comment "flanneld masq" -j MASQUERADE --random-fully
COMMIT
*filter
:FLANNEL-FWD - [0:0]
-A FORWARD -m comment --comment "flanneld forward" -j FLANNEL-FWD
-A FLANNEL-FWD -s %[2]s -m comment --comment "flanneld forward" -j ACCEPT
-A FLANNEL-FWD -d %[2]s -m comment --comment "flanneld forward" -j ACCEPT
COMMIT
RULES`, iptables[family], c.Network(family))
		annotate([...]string{"backend-data", "backend-v6-data"}[family], data)
		annotate([...]string{"public-ip", "public-ipv6"}[family], k.IP(family).String())
		env += fmt.Sprintf("FLANNEL_%[1]sNETWORK=%[2]s\nFLANNEL_%[1]sSUBNET=%[3]s\n", [...]string{"", "IPV6_"}[family], c.Network(family), subnet.Gateway(own))
	}
	annotate("backend-type", map[bool]string{true: "vxlan", false: "host-gw"}[c.isVXLAN()])
	annotate("kube-subnet-manager", "true")
	k.WriteFile(lab.SubnetEnvPath, env)
}

// routeAsFlannel leads to the nodes that have joined since its last call.
func (k *kubelet) routeAsFlannel() {
	for _, peer := range k.c.kubelets[k.agent.routed:] {
		for _, family := range k.c.Options.Families {
			switch to := peer.podSubnet(family); {
			case peer == k:
			case k.c.isVXLAN():
				k.Sh(`ip neighbour replace %[2]s lladdr %[3]s dev %[1]s nud permanent; bridge fdb replace %[3]s dev %[1]s dst %[4]s self permanent
					ip route replace %[5]s via %[2]s dev %[1]s onlink`, devices[family], to.Addr(), peer.mac(family), peer.IP(family), to)
			default:
				k.Sh(`ip -%d route show %[2]s | grep . || ip route add %[2]s via %[3]s dev eth0`, [...]int{4, 6}[family], to, peer.IP(family))
			}
		}
	}
	k.agent.routed = len(k.c.kubelets)
}

// writeFlannelPlugin makes a plugin that saves the delegate's configuration at
// ADD, and at DEL calls whichever delegate the saved one names.
func (k *kubelet) writeFlannelPlugin() (path string) {
	var ranges, routes []string
	for _, family := range k.c.Options.Families {
		ranges = append(ranges, fmt.Sprintf(`[{"subnet":"%s"}]`, k.podSubnet(family)))
		routes = append(routes, fmt.Sprintf(`{"dst":"%s"}`, k.c.Network(family)))
	}
	path = "/run/flannel-plugin"
	k.WriteFile(path, fmt.Sprintf(`#!/bin/sh -e
saved=/var/lib/cni/flannel/$CNI_CONTAINERID
mkdir -p /var/lib/cni/flannel
[ $CNI_COMMAND = DEL ] || echo '{"cniVersion":"0.3.1","hairpinMode":true,"ipMasq":false,"isDefaultGateway":true,"isGateway":true,"mtu":%d,
	"ipam":{"ranges":[%s],"routes":[%s],"type":"host-local"},"name":"cbr0","type":"bridge"}' >$saved
/opt/cni/bin/$(grep -Eo '"type": ?"(twill-)?bridge"' $saved | cut -d'"' -f4) <$saved
[ $CNI_COMMAND = ADD ] || rm $saved
`, k.c.podMTU(), strings.Join(ranges, ","), strings.Join(routes, ",")))
	k.Run("chmod", "+x", path)
	return path
}
