package policy_test

import (
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
)

func TestServicesAndHostPortsWithIPTables(t *testing.T) { tryServices(t, "iptables") }
func TestServicesAndHostPortsWithNftables(t *testing.T) { tryServices(t, "nftables") }

func tryServices(t *testing.T, proxyMode string) {
	t.Parallel()
	const hostPort = 7007
	s := newSite(t, 2, lab.Options{Families: lab.DualStack, KubeProxy: proxyMode})
	options := asDB
	options.Ports = []corev1.ContainerPort{
		{ContainerPort: lab.EchoPort, HostPort: hostPort}, {ContainerPort: lab.EchoPort, HostPort: hostPort, Protocol: corev1.ProtocolUDP},
	}
	db, home := s.addPod(0, options), s.nodes[0]
	friend, stranger := s.addPod(0, asTrusted), s.addPod(0)
	farFriend, farStranger := s.addPod(1, asTrusted), s.addPod(1)
	service := s.AddService(lab.EchoPort, db)

	// Each way in is first shown to work. Trusted pods may reach nothing but db,
	// so their egress too is judged after translation.
	ways := func(restricted bool) (probes []probe) {
		for _, family := range lab.DualStack {
			clusterIP := service.Addr(family)
			for _, to := range []netip.AddrPort{clusterIP, service.Via(home, family), netip.AddrPortFrom(home.IP(family), hostPort)} {
				reach(friend.Host, to)
				reach(db.Host, to)
				reach(home.Host, to)
				probes = append(probes, s.toAddress(stranger.Host, to, !restricted)...)
				if to != clusterIP {
					// These are masqueraded to db's own node, yet are not that node's traffic.
					probes = append(probes, s.toAddress(s.Outside, to, !restricted)...)
				}
			}
			reach(farFriend.Host, clusterIP)
			probes = append(probes, s.toAddress(farStranger.Host, clusterIP, !restricted)...)
		}
		return probes
	}
	s.eventually(ways(false))
	s.putPolicy("trusted", `{podSelector: {matchLabels: {role: trusted}}, policyTypes: [Egress], egress: [{to: [{podSelector: {matchLabels: {role: db}}}]}]}`)
	s.putPolicy("db", `{podSelector: {matchLabels: {role: db}}, policyTypes: [Ingress, Egress], ingress: [{from: [{podSelector: {matchLabels: {role: trusted}}}]}]}`)
	s.eventually(s.denied(stranger, db), s.denied(farFriend, farStranger), s.denied(friend, stranger))
	s.already(ways(true))
}

func TestNodesRepliesAndErrors(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	home, other := s.nodes[0], s.nodes[1]
	db, jailed, far := s.addPod(0, asDB), s.addPod(0, asJailed), s.addPod(1)
	lab.Reach(t, other, db)
	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy("jail", jailedReachNothing)
	s.eventually(s.denied(far, db), s.between(jailed.Host, home.Host, false), s.between(jailed.Host, s.Outside, false))

	// Neighbours must find each other afresh, and each answer is a reply.
	for _, host := range []*lab.Host{home.Host, db.Host, jailed.Host} {
		host.Sh("ip neigh flush all")
	}
	lab.Reach(t, home, db)
	lab.Reach(t, home, jailed)
	lab.Reach(t, db, jailed)
	lab.Reach(t, db, far)
	lab.Reach(t, db, s.Outside)

	for _, family := range lab.DualStack {
		lab.Eventually(t, func() error {
			if _, err := db.Dial("udp", netip.AddrPortFrom(far.IP(family), probePort)); !errors.Is(err, unix.ECONNREFUSED) {
				return fmt.Errorf("the ICMP error did not get back to an isolated pod: %w", err)
			}
			return nil
		})
		lab.Eventually(t, func() error { return db.Ping(jailed.IP(family), lab.PingOptions{Size: 4000}) })
	}

	// Another node is a peer like any other, under the first address of its subnet.
	s.already(s.between(other.Host, db.Host, false))
	s.putPolicy("node", fmt.Sprintf(`{podSelector: {matchLabels: {role: db}}, ingress: [{from: [{ipBlock: {cidr: %s/32}}, {ipBlock: {cidr: "%s/128"}}]}]}`,
		other.Subnet(lab.IPv4).Addr(), other.Subnet(lab.IPv6).Addr()))
	lab.Reach(t, other, db)
	s.already(s.denied(far, db))

	// A second network, such as Multus adds, is left alone.
	home.Sh("ip link add second up type bridge")
	for i, pod := range []*lab.Pod{db, jailed} {
		home.Sh("ip link add veth%d up master second type veth peer name net1 netns %s", i, filepath.Base(pod.Path()))
		pod.Sh("ip addr add 198.51.100.%d/24 dev net1; ip link set net1 up", i+1)
	}
	reach(jailed.Host, netip.AddrPortFrom(netip.MustParseAddr("198.51.100.1"), lab.EchoPort))
}
