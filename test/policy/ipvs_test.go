package policy_test

import (
	"net/netip"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
	"twill/internal/policy/enforcer"
)

// IPVS takes a Service's packets in through the input hook and sends them on
// through the output hook, where they must not pass for the node's own.
func TestIPVSOnAnOlderKernel(t *testing.T) {
	t.Parallel()
	ipvsadm := sandbox.Tool(t, "ipvsadm")
	if lab.Rerun(t, vm.Linux61) {
		return
	}
	s := newSite(t, 1, lab.Options{})
	node, db, friend, stranger := s.nodes[0], s.addPod(0, asDB), s.addPod(0, asTrusted), s.addPod(0)

	// This is how kube-proxy sets up a Service.
	service := netip.MustParseAddrPort("10.96.0.10:7")
	node.Sh("modprobe ip_vs; ip link add kube-ipvs0 type dummy; ip addr add %s/32 dev kube-ipvs0", service.Addr())
	node.Sysctl("net/ipv4/vs/conntrack", "1")
	node.Sh("for p in -t -u; do %[1]s -A $p %[2]s -s rr; %[1]s -a $p %[2]s -r %[3]s -m; done", ipvsadm, service, db.Echo(lab.IPv4))
	reach(stranger.Host, service)

	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy("trusted", `{podSelector: {matchLabels: {role: trusted}}, policyTypes: [Egress], egress: [{to: [{podSelector: {matchLabels: {role: db}}}]}]}`)
	s.waitPod(friend, func(p enforcer.PodStatus) bool { return len(p.Egress) == 1 })
	s.already(s.toAddress(stranger.Host, service, false), s.toAddress(friend.Host, service, true))
	reach(friend.Host, service)
	reach(node.Host, service)
}
