package policy_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"

	"twill/internal/lab"
	"twill/internal/subsystem/policy/enforcer"
)

func TestAllowedTrafficNeverNoticesPolicyComeAndGo(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	home := s.nodes[0]
	db, friend, stranger, farFriend := s.addPod(0, asDB), s.addPod(0, asTrusted), s.addPod(0), s.addPod(1, asTrusted)
	if hasRules(home) {
		t.Fatal("there are rules, but no policies")
	}
	streams := []*lab.Stream{friend.Stream(db.Echo(lab.IPv4)), farFriend.Stream(db.Echo(lab.IPv6))}

	s.putPolicy("db", onlyTrustedReachDB)
	s.eventually(s.denied(stranger, db))
	s.waitState(enforcer.Active, s.nodes...)
	holds := func() {
		t.Helper()
		s.already(s.denied(stranger, db), s.allowed(friend, db), s.allowed(farFriend, db))
	}

	home.Agent.Kill()
	holds()
	home.Agent.Start()
	holds()

	s.API.Cut()
	holds()
	home.Agent.Stop()
	home.Agent.Launch()
	home.Agent.WaitLog("policy watch")
	holds()
	s.API.Restore()
	s.waitState(enforcer.Active, home)
	holds()

	s.deletePolicy("db")
	s.waitState(enforcer.Idle, s.nodes...)
	s.eventually(s.allowed(stranger, db))
	if hasRules(home) {
		t.Error("rules outlive the last policy")
	}
	s.putPolicy("db", onlyTrustedReachDB)
	s.eventually(s.denied(stranger, db))

	for _, stream := range streams {
		if loss := stream.Stop(); loss.Lost > 0 {
			t.Errorf("an allowed stream lost %+v", loss)
		}
	}
}

func TestAConnectionEndsWithItsPermission(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{})
	db, friend := s.addPod(0, asDB), s.addPod(1, asTrusted)
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, s.nodes...)
	conn, err := friend.DialContext(t.Context(), "udp", db.Echo(lab.IPv4).String())
	s.must(err)
	defer conn.Close()
	for range 10 {
		lab.Eventually(t, func() error { return exchange(conn) })
	}

	s.setRole(friend, "former")
	lab.Eventually(t, func() error {
		if before := s.dropped(); exchange(conn) == nil || s.dropped() == before {
			return errors.New("the connection still works")
		}
		return nil
	})
	s.setRole(friend, "trusted")
	lab.Eventually(t, func() error { return exchange(conn) })
}

func exchange(conn net.Conn) error {
	if err := conn.SetDeadline(time.Now().Add(200 * time.Millisecond)); err != nil {
		return err
	}
	if _, err := conn.Write([]byte("hello")); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 16))
	return err
}

func TestRulesHeal(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{Families: lab.DualStack})
	node, db, friend, stranger := s.nodes[0], s.addPod(0, asDB), s.addPod(0, asTrusted), s.addPod(0)
	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy(strings.Repeat("long.", 50)+"end", `{podSelector: {matchLabels: {role: db}}, ingress: [{from: [{ipBlock: {cidr: 192.0.2.0/24}}], ports: [{port: web}]}]}`)
	s.waitPod(db, func(p enforcer.PodStatus) bool { return len(p.Ingress) == 2 })
	if listing := node.Run("nft", "list", "ruleset"); !strings.Contains(listing, "chain ingress/default/db/") {
		t.Errorf("nft doesn't show the policy by name:\n%s", listing)
	}
	for _, damage := range []string{
		"nft flush ruleset",
		"nft flush chain inet twill-policy forward-ingress",
		"sysctl -w net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0; ip link set cni0 type bridge nf_call_iptables 0 nf_call_ip6tables 0",
		"nft flush set bridge twill-policy bindings-v4",
	} {
		node.Sh("%s", damage)
		s.eventually(s.denied(stranger, db), s.allowed(friend, db))
	}
}

func TestAuditCountsAndOffRemoves(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{Flags: []string{"--network-policy=audit"}})
	node, db, jailed := s.nodes[0], s.addPod(0, asDB), s.addPod(0, asJailed)
	switchTo := func(mode string) {
		node.Agent.Args = append(node.Agent.Args, "--network-policy="+mode)
		node.Agent.Restart()
	}
	twill := func(fails bool, want []string, args ...string) {
		t.Helper()
		text, err := node.Twill(append([]string{"policy"}, args...)...)
		for _, words := range want {
			if (err != nil) != fails || !strings.Contains(text, words) {
				t.Errorf("twill policy %v gave %v, and no %q in:\n%s", args, err, words, text)
			}
		}
	}
	explain := []string{"explain", "default/" + jailed.Name, db.IPs[0].String(), "53/udp"}
	twill(false, []string{"the cluster has no policies"}, explain...)

	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy("jail", jailedReachNothing)
	s.waitPod(jailed, func(p enforcer.PodStatus) bool { return len(p.Egress) == 1 })
	lab.Reach(t, jailed, db)
	s.waitPod(db, func(p enforcer.PodStatus) bool { return p.Drops.Ingress > 0 && p.Drops.Egress == 0 })
	s.waitPod(jailed, func(p enforcer.PodStatus) bool {
		return p.Drops.Egress > 0 && p.Drops.Ingress == 0 && p.Drops.Forged == 0
	})
	twill(false, []string{"would have dropped", "default/" + db.Name}, "status")
	twill(false, []string{`"state": "active"`}, "status", "--json")
	twill(true, []string{"unknown command"}, "explian")
	twill(true, []string{"no rule matches in default/jail", "no rule matches in default/db", "only audits"}, explain...)
	twill(false, []string{"the node's own traffic"}, "explain", node.IPs[0].String(), "default/"+db.Name, "80")

	switchTo("enforce")
	s.already(s.denied(jailed, db))

	switchTo("off")
	s.already(s.allowed(jailed, db))
	if _, err := node.ReadFile("/var/lib/twill/policy.json"); err == nil || hasRules(node) {
		t.Error("off leaves rules or state behind")
	}
	twill(false, []string{"--network-policy=off"}, explain...)
}

func TestPodsAreWatchedOnlyWhileThereArePolicies(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	watches := func() (count int) {
		metrics, err := s.Kube.RESTClient().Get().AbsPath("/metrics").DoRaw(t.Context())
		s.must(err)
		const series = `apiserver_longrunning_requests{component="apiserver",group="",resource="pods",scope="cluster",subresource="",verb="WATCH",version="v1"}`
		_, value, _ := strings.Cut(string(metrics), series)
		_, err = fmt.Sscan(value, &count)
		s.must(err)
		return count
	}
	// The API server has watches of its own, and an earlier test's may linger.
	lab.Eventually(t, func() error {
		before := watches()
		s.putPolicy("db", onlyTrustedReachDB)
		s.waitState(enforcer.Active, s.nodes...)
		during := watches()
		s.deletePolicy("db")
		s.waitState(enforcer.Idle, s.nodes...)
		if after := watches(); during != before+1 || after != before {
			return fmt.Errorf("watches on all pods: %d before a policy, %d with it, %d after it", before, during, after)
		}
		return nil
	})
}

func TestANodeThatCannotFilterIsNotReady(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node := s.nodes[0]
	// The agent sees a kernel that can't filter IPv6 on a bridge.
	node.Sh("mkdir -p /run/sys/net/bridge; ln -s /proc/sys/net/ipv4 /run/sys/net; ln -s /proc/sys/net/bridge/bridge-nf-call-iptables /run/sys/net/bridge")
	node.Agent.Args = append(node.Agent.Args, "--sysctl-dir=/run/sys")
	node.Agent.Restart()
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitUnready(node, "modprobe br_netfilter")
	node.Sh("ln -s /proc/sys/net/bridge/bridge-nf-call-ip6tables /run/sys/net/bridge")
	node.Agent.WaitReady()

	// As the ptp plugin would have it.
	node.Sh("ip link add routed type veth; ip addr add %s/32 dev routed", node.Subnet(lab.IPv4).Addr().Next())
	routed := node.NewPod()
	routed.IPs = []netip.Addr{node.Subnet(lab.IPv4).Addr().Next().Next()}
	routed.Publish()
	s.waitUnready(node, "only be enforced on a bridge")
	node.Sh("ip link del routed")
	node.Agent.WaitReady()
}

func TestAMacvlanDelegateMakesTheNodeUnready(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, pod := s.nodes[0], s.addPod(0, asDB)
	use := func(network, plugin string) {
		node.WriteFile(lab.ConflistPath, fmt.Sprintf(`{"name": %q, "cniVersion": "1.0.0", "plugins": [%s]}`, network, plugin))
	}

	// A second interface, as Multus adds one, is no reason.
	use("second", `{"type": "macvlan", "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}`)
	second := *pod.Runtime
	second.IfName = "net1"
	s.must(node.CNI(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		_, err := cni.AddNetworkList(ctx, list, &second)
		return err
	}))
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, node)
	node.Agent.WaitReady()

	use("cbr0", `{"type": "flannel", "delegate": {"type": "macvlan"}}`)
	unfiltered := node.AddPod(asDB)
	why := fmt.Sprintf(`default/%s is attached by "macvlan"`, unfiltered.Name)
	s.waitUnready(node, why)

	// An audit says so too, but holds up no takeover.
	enforcing := node.Agent.Args
	node.Agent.Args = append(slices.Clone(enforcing), "--network-policy=audit")
	node.Agent.Restart()
	node.Agent.WaitLog("past every filter")

	node.Agent.Stop()
	node.Agent.Args = enforcing
	node.Agent.Launch()
	s.waitUnready(node, why)
	unfiltered.Remove()
	node.Agent.WaitReady()
}
