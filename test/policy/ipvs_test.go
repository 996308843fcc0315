package policy_test

import (
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"testing"

	"go4.org/netipx"

	"twill/internal/journal"
	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/guard"
	"twill/internal/subsystem/policy/ruleset"
)

// IPVS takes a Service's packets in through the input hook and sends them on
// through the output hook, where they must not pass for the node's own.
//
// A cluster takes minutes under emulation, so the test writes the rules itself.
func TestIPVSOnAnOlderKernel(t *testing.T) {
	t.Parallel()
	ipvsadm := sandbox.Tool(t, "ipvsadm")
	if vm.Rerun(t, vm.Linux61) {
		return
	}
	s, cluster := &site{Cluster: &lab.Cluster{Options: lab.Options{Families: lab.IPv4Only}}, t: t}, policy.NewCluster()
	own, service := netip.MustParsePrefix("10.244.1.0/24"), netip.MustParseAddrPort("10.96.0.10:7")
	gateway := own.Addr().Next()
	node := lab.NewHost(t, "node", sandbox.NewNet(t), gateway)
	node.Sh("ip link add cni0 index 100 up type bridge; ip addr add %s/24 dev cni0", gateway)
	node.Sysctl("net/ipv4/ip_forward", "1")
	s.watch(node)

	var attachments []policy.Attachment
	addPod := func(name string, number byte) *lab.Host {
		pod := lab.NewHost(t, name, sandbox.NewNet(t), netip.AddrFrom4([4]byte{10, 244, 1, number}))
		id, port := policy.PodID{Namespace: "shop", Name: name}, 100+int(number)
		node.Sh("ip link add veth%[1]d index %[1]d up master cni0 type veth peer name eth0 netns %s", port, filepath.Base(pod.Path()))
		pod.Sh("ip addr add %s/24 dev eth0; ip link set eth0 up; ip route add default via %s", pod.IPs[0], gateway)
		s.listen(pod)
		cluster.SetPod(id.Namespace, name, &policy.Pod{PodID: id, Labels: policy.Labels{{Key: "name", Value: name}}})
		attachments = append(attachments, policy.Attachment{Port: port, PortName: fmt.Sprint("veth", port), Bridge: "cni0", MAC: [6]byte(macOf(pod, "eth0")), Addresses: pod.IPs, Pod: id})
		return pod
	}
	db, friend, stranger := addPod("db", 2), addPod("friend", 3), addPod("stranger", 4)

	// This is how kube-proxy sets up a Service.
	node.Sh("modprobe ip_vs; ip link add kube-ipvs0 type dummy; ip addr add %s/32 dev kube-ipvs0", service.Addr())
	node.Sysctl("net/ipv4/vs/conntrack", "1")
	node.Sh("for p in -t -u; do %[1]s -A $p %[2]s -s rr; %[1]s -a $p %[2]s -r %[3]s -m; done", ipvsadm, service, db.Echo(lab.IPv4))
	// Each kernel has its own way of showing a tag to the rules.
	tagged := func(arrives bool) []probe {
		f := frame{macOf(stranger, "eth0"), macOf(db, "eth0"), 1, stranger.IPs[0], db.IPs[0]}
		return []probe{{"a VLAN tag", func(id uint32) error { return inject(stranger, f.bytes(id)) }, arrives}}
	}
	s.eventually(s.toAddress(stranger, service, true), tagged(true))

	allowOnly := func(pod *lab.Host, direction policy.Direction, peer *lab.Host) {
		p := &policy.Policy{Namespace: "shop", Name: pod.Name, Subject: policy.PodSelector{Pods: policy.Selector{{Key: "name", Operator: "In", Values: []string{pod.Name}}}}}
		p.Applies[direction] = true
		var block netipx.IPSetBuilder
		block.Add(peer.IPs[0])
		addresses, err := block.IPSet()
		s.must(err)
		p.Rules[direction] = []policy.Rule{{AnyPort: true, Blocks: *addresses}}
		cluster.SetPolicy(p.Namespace, p.Name, p)
	}
	allowOnly(db, policy.Ingress, friend)
	allowOnly(friend, policy.Egress, db)
	tables := ruleset.NewTables(s.nftables[0], journal.New(slog.New(slog.DiscardHandler)), false)
	tables.Describe(cluster, policy.Compile(cluster, [2]netip.Prefix{lab.IPv4: own}, attachments))
	node.Must(tables.Commit)
	roles := map[int]guard.Role{100: guard.Bridge, 102: guard.IsolatedPort, 103: guard.IsolatedPort, 104: guard.OpenPort}
	node.Must(func() error { return guard.Attach(t.Context(), "/nowhere", [2]netip.Prefix{lab.IPv4: own}, roles) })

	s.already(s.toAddress(stranger, service, false), s.toAddress(friend, service, true), tagged(false))
	reach(friend, service)
	reach(node, service)

	node.Must(func() error { return s.nftables[0].Delete(ruleset.InetTable) })
	s.already(s.toAddress(stranger, service, false), s.between(friend, stranger, false), s.between(node, db, true))
}
