//go:build kernels

package backends

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/strongswan/govici/vici"
	"github.com/vishvananda/netlink"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
)

func TestIPsecBesideFlannel(t *testing.T) {
	lab.NeedFlannel(t)
	if rerunForIPsec(t) {
		return
	}
	p := newIPsecPair(t, row{backend: ipsecWith(""), families: lab.IPv4Only, mtu: 1423, routed: true, store: kubernetes}, lab.NodeOptions{Flannel: true})
	node := p.far.Node
	inClear := watchClear(node, p.near.Node)
	p.carriesTraffic()
	if got := node.SubnetEnv()["FLANNEL_MTU"]; got != "1423" {
		t.Errorf("Flannel's MTU is %s", got)
	}
	p.survivesRekeying(p.near.Node)
	if out, err := p.near.Node.Twill("doctor"); err != nil && strings.Contains(out, "not through the tunnel") {
		t.Errorf("doctor finds fault with the way to Flannel:\n%s", out)
	}

	t.Log("twill restarts, and then Flannel")
	stream := p.far.StreamEvery(pace(), p.near.Echo(lab.IPv4))
	p.near.Node.Agent.Restart()
	p.awaitHandshake(p.near.Node)
	stream.WaitFlowing()
	t.Logf("%+v", stream.Stop())
	node.Agent.Restart()
	lab.Mesh(t, p.near, p.far)

	t.Log("twill takes over")
	stream = p.far.StreamEvery(pace(), p.near.Echo(lab.IPv4))
	before := leaseForm(p.published(node))
	sentInClear := inClear() // Under Flannel, what the node itself sends to pods leaves so.
	node.Agent.Stop()
	node.InstallAgent(lab.Twill)
	node.Agent.Start()
	stream.WaitFlowing()
	if after := leaseForm(p.published(node)); after != before {
		t.Errorf("Flannel published %q, and twill %q", before, after)
	}
	if policies := node.Sh("ip xfrm policy"); strings.Contains(policies, "reqid 11 ") {
		t.Errorf("Flannel's policies are left:\n%s", policies)
	}
	p.holdsAPolicy()
	if count := inClear(); count != sentInClear {
		t.Errorf("the count of packets in clear went from %s to %s", sentInClear, count)
	}

	t.Log("back to Flannel")
	node.Agent.Stop()
	node.InstallAgent(lab.Flannel)
	node.Agent.Start()
	lab.Reach(t, p.near, p.far)
	if out, err := node.Twill("uninstall", "--to-flannel"); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
	stream.WaitFlowing()
	stream.Stop()
	if left := node.Sh("ip xfrm policy; ip xfrm state; ip -d link"); strings.Contains(left, "if_id") || strings.Contains(left, "action block") {
		t.Errorf("twill left:\n%s", left)
	}
}

// command gives one to a node's charon, and waits until the node uses two new SAs.
func (p *pair) command(node *lab.Node, name string, arguments map[string]string) {
	p.Log("charon on", node, "is told to", name)
	session, err := vici.NewSession(vici.WithDialContext(func(ctx context.Context, _, _ string) (net.Conn, error) {
		return node.DialContext(ctx, "unix", "/run/flannel/twill/charon.vici")
	}))
	p.check(err)
	defer session.Close()
	request, err := vici.MarshalMessage(arguments)
	p.check(err)
	inUse := func() (spis []int) {
		for _, sa := range listSAs(node) {
			if sa.Statistics.Packets > 5 { // A probe is not use.
				spis = append(spis, sa.Spi)
			}
		}
		return spis
	}
	before := inUse()
	_, err = session.Call(p.Context(), name, request)
	p.check(err)
	lab.Eventually(p, func() error {
		if fresh := slices.DeleteFunc(inUse(), func(spi int) bool { return slices.Contains(before, spi) }); len(fresh) < 2 {
			return fmt.Errorf("the new SAs in use are %x", fresh)
		}
		return nil
	})
}

// survivesRekeying has charon do what it does when sequence numbers run low, and Flannel's every hour.
func (p *pair) survivesRekeying(node *lab.Node) {
	stream := p.far.StreamEvery(pace(), p.near.Echo(p.cluster.Options.Families[0]))
	p.command(node, "rekey", map[string]string{"child": "pods"})
	stream.WaitFlowing()
	p.Logf("%+v", stream.Stop())
}

func TestIPsecRenewsItsSessions(t *testing.T) {
	if rerunForIPsec(t) {
		return
	}
	r := row{backend: ipsecWith(`, "ESPProposal": "aes256-sha256-ecp256"`), families: lab.IPv6Only, mtu: 1403, store: kubernetes}
	p := newIPsecPair(t, r, lab.NodeOptions{})
	near, far := p.near.Node, p.far.Node
	p.carriesTraffic()
	p.renegotiatesWithoutLoss(near)
	p.renegotiatesWithoutLoss(far)
	p.withoutLoss(func() {
		// This is what an agent asks for after an hour.
		p.command(far, "initiate", map[string]string{"ike": near.Name, "child": "pods", "timeout": "-1"})
		p.command(near, "initiate", map[string]string{"ike": far.Name, "child": "pods", "timeout": "-1"})
	})
	if sas := near.Sh("ip -s xfrm state"); !strings.Contains(sas, "expire add: soft 0(sec), hard 7200(sec)") {
		t.Errorf("the SAs have another lifetime:\n%s", sas)
	}
	p.survivesRekeying(far)

	t.Log("charon dies")
	p.withoutLoss(func() {
		before := p.outboundSA(near)
		near.Sh("kill -9 $(cat /run/charon.pid)")
		near.Agent.WaitLog("ended with signal: killed")
		lab.Eventually(t, func() error {
			if p.outboundSA(near) == before {
				return fmt.Errorf("%s has no new SA", near)
			}
			return nil
		})
	})
	p.repairsDamage()

	t.Log("a new key, on one node and then on the other")
	rekeyed := strings.ReplaceAll(p.cluster.NetConf(), "ipsecPSK", "otherPSK")
	p.withoutLoss(func() {
		far.WriteFile(lab.NetConfPath, rekeyed)
		far.Agent.Restart()
		far.Agent.WaitLog("AUTHENTICATION_FAILED")
		if out, _ := far.Twill("doctor"); !strings.Contains(out, "no handshake with "+near.Name) {
			t.Errorf("doctor says:\n%s", out)
		}
	})
	near.WriteFile(lab.NetConfPath, rekeyed)
	p.renegotiatesWithoutLoss(near)
	out, _ := near.Twill("status", "--json")
	metrics, err := near.Get(lab.HealthURL + "/metrics")
	if err != nil || !strings.Contains(metrics, `twill_ipsec_last_handshake_timestamp_seconds{device="flannel.ipsec",peer="`+far.Name) || strings.Contains(out+metrics+near.Agent.FullLog(), "PSKother") {
		t.Errorf("the status and the metrics lack the handshake, or hold the key: %v\n%s\n%s", err, out, metrics)
	}

	t.Log("a peer leaves")
	far.Agent.Kill()
	far.Unregister()
	lab.Eventually(t, func() error {
		if left := near.Sh("ip xfrm policy | grep -B2 -e tmpl -e block || true"); strings.TrimSpace(left) != "" {
			return fmt.Errorf("%s still has:\n%s", near, left)
		}
		return nil
	})
}

func TestIPsecInUDPBesideTheFastPath(t *testing.T) {
	if rerunForIPsec(t) {
		return
	}
	r := row{backend: ipsecWith(`, "UDPEncap": true`), families: lab.DualStack, mtu: 1415, store: etcd, flags: []string{"--fast-path=auto"}}
	p := newIPsecPair(t, r, lab.NodeOptions{})
	node := p.near.Node
	inClear := watchClear(node, p.far.Node)
	p.carriesTraffic()
	if sas := node.Sh("ip xfrm state"); !strings.Contains(sas, "espinudp") {
		t.Errorf("the SAs are not in UDP:\n%s", sas)
	}
	// A flow between two pods of one node shows that this pod is on the fast path.
	neighbour := node.AddPod()
	local, remote := p.near.StreamEvery(10*time.Millisecond, neighbour.Echo(lab.IPv4)), p.near.StreamEvery(10*time.Millisecond, p.far.Echo(lab.IPv4))
	lab.Eventually(t, func() error {
		flows, err := node.Twill("flows")
		if strings.Contains(flows, p.far.IP(lab.IPv4).String()+":") {
			t.Fatalf("the fast path carries an encrypted flow:\n%s", flows)
		}
		if !strings.Contains(flows, neighbour.IP(lab.IPv4).String()+":") {
			return fmt.Errorf("the fast path carries nothing yet: %w\n%s", err, flows)
		}
		return nil
	})
	local.Stop()
	if loss := remote.Stop(); loss.Lost > 0 || inClear() != "0" {
		t.Errorf("%s packets left in clear, with %+v", inClear(), loss)
	}

	t.Log("masquerading, from outside to a pod on another node")
	p.cluster.Outside.Sh("ip route add %s via %s", p.far.Node.Subnet(lab.IPv4), node.IP(lab.IPv4))
	p.cluster.Outside.WaitDial("tcp", p.far.Echo(lab.IPv4))
}

func TestIPsecCrossesNAT(t *testing.T) {
	if rerunForIPsec(t) {
		return
	}
	const public = "203.0.113.7"
	r := row{backend: ipsecWith(""), families: lab.IPv4Only, mtu: 1423, routed: true}
	p := newPairWith(t, r, lab.Options{Backend: r.backend, Families: r.families}, func(c *lab.Cluster, link *lab.Segment) *lab.Node {
		hidden := c.AddNode(lab.NodeOptions{Segment: link, Flags: []string{"--public-ip=" + public}, Stopped: true})
		c.Outside.Sh(`nft 'add table ip nat
			add chain ip nat in { type nat hook prerouting priority dstnat; }; add rule ip nat in ip daddr %[1]s dnat to %[2]s
			add chain ip nat out { type nat hook postrouting priority srcnat; }; add rule ip nat out ip saddr %[2]s snat to %[1]s'`, public, hidden.IP(lab.IPv4))
		hidden.Agent.Start()
		return hidden
	})
	p.carriesTraffic()
	p.far.Node.Agent.Restart()
	p.awaitHandshake(p.far.Node)
	lab.Mesh(t, p.near, p.far)
}

func TestChangeBetweenWireGuardAndIPsec(t *testing.T) {
	if rerunForIPsec(t) {
		return
	}
	r := newRollout(t, lab.Options{Backend: "wireguard", Etcd: true}, 2)
	inClear := watchClear(r.nodes[0], r.nodes[1])
	r.losesNothing(func(r *rollout) {
		r.changeTo(ipsecWith(""), "flannel.ipsec")
		r.changeTo("wireguard", wgDevices[:]...)
	})
	if count := inClear(); count != "0" {
		t.Errorf("%s packets left in clear", count)
	}
}

// received reports whether several ESP packets have reached a node, so that its agent has seen some.
func received(node *lab.Node) bool {
	return slices.ContainsFunc(listSAs(node), func(sa netlink.XfrmState) bool {
		return kernel.Addr(sa.Dst) == node.IP(lab.IPv4) && sa.Statistics.Packets > 3
	})
}

func listSAs(node *lab.Node) (sas []netlink.XfrmState) {
	node.Must(func() (err error) {
		sas, err = netlink.XfrmStateList(netlink.FAMILY_ALL)
		return err
	})
	return sas
}

func TestChangeToIPsecAndBack(t *testing.T) {
	if rerunForIPsec(t) {
		return
	}
	r := newRollout(t, lab.Options{Flags: []string{"--fast-path=off", "--network-policy=off"}}, 3)
	a, b, c := r.nodes[0], r.nodes[1], r.nodes[2]
	inClear := watchClear(a, b)
	r.startTraffic()

	t.Log("a pair stays where it is while ESP is blocked one way, and so does a node without charon")
	b.Run("nft", "add table inet block; add chain inet block in { type filter hook input priority 0; }; add rule inet block in meta l4proto esp drop")
	r.configure(ipsecWith(""))
	r.restart(a, b)
	c.Agent.Stop()
	c.Sh("mount -t tmpfs none /usr/lib/ipsec")
	c.Agent.Launch()
	c.Agent.WaitLog("needs strongSwan's charon")
	lab.Eventually(t, func() error {
		if change := r.awaitProgress(a, 0, b, c); !strings.Contains(change.Waiting[0].Reason, "IP protocol 50") || !received(a) {
			return fmt.Errorf("%s reports %+v", a, change)
		}
		return nil
	})
	b.Run("nft", "delete table inet block")
	r.awaitProgress(a, 1, c)
	c.Sh("umount /usr/lib/ipsec")
	r.restart(c)
	r.awaitDone(ipsecWith(""), "flannel.ipsec")

	t.Log("the way back needs the flag")
	before := inClear()
	r.configure("vxlan")
	a.Agent.Stop()
	a.Agent.Launch()
	a.Agent.WaitLog("would no longer be encrypted")
	if after := inClear(); before == "0" || after != before {
		t.Errorf("the count of packets in clear went from %s to %s", before, after)
	}
	for _, node := range r.nodes {
		node.Agent.Args = append(node.Agent.Args, "--allow-backend-change")
	}
	r.changeTo("vxlan", vxlanDevices[:]...)
	r.stopTraffic()
	lab.Eventually(t, func() error {
		if left := a.Sh("ip xfrm policy; ip xfrm state; ss -Hlun sport 500"); strings.TrimSpace(left) != "" {
			return fmt.Errorf("%s still has:\n%s", a, left)
		}
		return nil
	})
}
