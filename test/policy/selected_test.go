package policy_test

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/subsystem/policy/enforcer"
)

const selectsNobody = `{podSelector: {matchLabels: {role: nobody}}, policyTypes: [Ingress, Egress]}`

// hide moves a pod's address off its veth, as KubeVirt does, and takes away twill's record of it.
func (s *site) hide(pod *lab.Pod) {
	own := pod.Node.Subnet(lab.IPv4)
	pod.Sh("ip addr flush dev eth0; ip link add br0 up type bridge; ip link set eth0 master br0; ip addr add %s/%d dev br0; ip route add default via %s",
		pod.IPs[0], own.Bits(), own.Addr().Next())
	pod.Node.Sh("rm $(grep -l '\"%s\"' /run/flannel/pods/*)", pod.Name)
}

func TestPodsWhoseAddressIsOffTheVeth(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, db, friend, stranger := s.nodes[0], s.addPod(0, asDB), s.addPod(0, asTrusted), s.addPod(0)
	restartWithout := func(pod *lab.Pod) {
		node.Agent.Stop()
		node.Sh("rm /var/lib/cni/results/*%s*", pod.Runtime.ContainerID)
		node.Agent.Start()
	}
	node.Agent.Stop()
	s.hide(db)
	s.hide(friend)
	node.Agent.Start()

	// Both are known from the runtime's cache.
	s.putPolicy("nobody", selectsNobody)
	s.waitPod(db, func(p enforcer.PodStatus) bool { return p.Name == db.Name && p.Waiting == "" })
	lab.Mesh(t, db, friend, stranger)
	s.putPolicy("db", onlyTrustedReachDB)
	s.eventually(s.denied(stranger, db), s.allowed(friend, db))

	// One is known from its address file.
	restartWithout(db)
	s.waitPod(db, func(p enforcer.PodStatus) bool { return p.Name == db.Name && p.Waiting == "" })
	s.eventually(s.denied(stranger, db), s.allowed(friend, db))

	// Two cannot be told apart.
	node.Agent.Args = append(node.Agent.Args, "--network-policy=audit")
	restartWithout(friend)
	node.Agent.WaitLog("cannot tell which pod is behind " + db.Result.Interfaces[1].Name)
	s.waitPod(db, func(p enforcer.PodStatus) bool { return p.Name == db.Name && p.Waiting != "" })
}

func TestASecondNetworkOnTheBridge(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, a, b, forger := s.nodes[0], s.addPod(0), s.addPod(0, asDB), s.addPod(0)
	s.putPolicy("nobody", selectsNobody)
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitGuarded(node)
	node.WriteFile(lab.ConflistPath, `{"name": "second", "cniVersion": "1.0.0", "plugins": [{"type": "bridge",
		"ipam": {"type": "host-local", "ranges": [[{"subnet": "198.51.100.0/24"}], [{"subnet": "fd00:51::/64"}]]}}]}`)
	for _, pod := range []*lab.Pod{a, b} {
		second := *pod.Runtime
		second.IfName = "net1"
		s.must(node.CNI(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
			_, err := cni.AddNetworkList(ctx, list, &second)
			return err
		}))
	}
	ofA, ofB := netip.MustParseAddr("198.51.100.2"), netip.MustParseAddr("198.51.100.3")
	reach(a.Host, netip.AddrPortFrom(ofB, lab.EchoPort))
	reach(b.Host, netip.AddrPortFrom(ofA, lab.EchoPort))
	reach(a.Host, netip.AddrPortFrom(netip.MustParseAddr("fd00:51::3"), lab.EchoPort))
	lab.Mesh(t, a, forger)
	s.already(s.denied(a, b), s.forged(forger, ofB, a.IPs[0]))
}

// forged returns a probe with a false source, sent by way of the gateway.
func (s *site) forged(sender *lab.Pod, from, to netip.Addr) []probe {
	f := frame{macOf(sender.Host, "eth0"), macOf(sender.Node.Host, "cni0"), 0, from, to}
	return []probe{{name: fmt.Sprint(sender, " as ", from), send: func(id uint32) error { return inject(sender.Host, f.bytes(id)) }}}
}

func TestAPodThatRoutesForOthers(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{Families: lab.DualStack})
	node, gateway, server, forger := s.nodes[0], s.addPod(0), s.addPod(0), s.addPod(0)
	client := lab.NewHost(t, "client", sandbox.NewNet(t), netip.MustParseAddr("10.8.0.2"), netip.MustParseAddr("fd00:8::2"))
	s.listen(client)
	gateway.Sh(`sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1; ip link add vpn up type veth peer name eth0 netns %s
		ip addr add 10.8.0.1/24 dev vpn; ip addr add fd00:8::1/64 dev vpn nodad`, client.Path())
	client.Sh(`ip link set eth0 up; ip addr add 10.8.0.2/24 dev eth0; ip addr add fd00:8::2/64 dev eth0 nodad
		ip route add default via 10.8.0.1; ip route add default via fd00:8::1`)
	s.putPolicy("nobody", selectsNobody)
	s.waitState(enforcer.Active, node)
	s.already(s.between(client, server.Host, false))

	node.Sh("ip route add 10.8.0.0/24 via %s; ip route add fd00:8::/64 via %s", gateway.IP(lab.IPv4), gateway.IP(lab.IPv6))
	node.Sh("ip route add 10.8.0.128/25 via %s", s.Outside.IPs[0])
	lab.Reach(t, client, server)
	lab.Reach(t, server, client)
	s.already(
		s.forged(forger, client.IPs[0], server.IPs[0]),
		s.forged(gateway, netip.MustParseAddr("10.9.0.2"), server.IPs[0]),
		s.forged(gateway, netip.MustParseAddr("10.8.0.200"), server.IPs[0]),
	)

	// A route is no way around the gateway's own policies.
	s.putPolicy("jail", jailedReachNothing)
	s.setRole(gateway, "jailed")
	s.eventually(s.between(client, server.Host, false))
	lab.Reach(t, server, client)
	if text, err := node.Twill("policy", "explain", "10.8.0.2", server.IPs[0].String(), "80"); err == nil || !strings.Contains(text, "default/jail") {
		t.Errorf("explain gave %v:\n%s", err, text)
	}

	s.setRole(gateway, "free")
	lab.Reach(t, client, server)
	node.Sh("ip route del 10.8.0.0/24")
	lab.Eventually(t, func() error {
		if r := s.try(s.forged(gateway, client.IPs[0], server.IPs[0])); len(r.leaked) > 0 {
			return fmt.Errorf("leaked: %q", r.leaked)
		}
		return nil
	})
}

func TestAPodMayBeAllowedItsNode(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack, Flags: []string{"--allow-pod-to-node"}})
	node, jailed, near := s.nodes[0], s.addPod(0, asJailed), s.addPod(0)
	s.putPolicy("jail", jailedReachNothing)
	s.waitGuarded(node)
	s.eventually(s.denied(jailed, near), s.between(jailed.Host, s.nodes[1].Host, false), s.between(jailed.Host, node.Host, true))
	lab.Reach(t, jailed, node)
	if text, err := node.Twill("policy", "explain", "default/"+jailed.Name, node.IPs[0].String(), "80"); err != nil {
		t.Errorf("explain gave %v:\n%s", err, text)
	}
}
