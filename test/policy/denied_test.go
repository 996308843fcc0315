package policy_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/subsystem/policy/enforcer"
)

const denyAll = `{podSelector: {}, policyTypes: [Ingress, Egress]}`

// pause gives a flood some thousands of datagrams a second.
const pause = 3 * time.Millisecond

// waitArrivals waits until each flood has been seen to arrive or, if not, to send a few hundred datagrams in vain.
func (s *site) waitArrivals(arrive bool, floods map[string]*lab.Flood) {
	s.t.Helper()
	// All are watched at once, since they run at once.
	type counts struct{ sent, received int64 }
	waiting := map[string]counts{}
	for name, f := range floods {
		waiting[name] = counts{f.Sent.Load(), f.Received.Load()}
	}
	lab.Eventually(s.t, func() (err error) {
		for name, last := range waiting {
			now := counts{floods[name].Sent.Load(), floods[name].Received.Load()}
			switch {
			case arrive && now.received > last.received+100, !arrive && now.received == last.received && now.sent > last.sent+300:
				delete(waiting, name)
				continue
			case !arrive && now.received > last.received:
				waiting[name] = now
			}
			err = errors.Join(err, fmt.Errorf("%s: %d sent, %d received; want arrivals: %t", name, now.sent, now.received, arrive))
		}
		return err
	})
}

// waitSent waits until each flood has sent so many more datagrams.
func (s *site) waitSent(count int64, floods map[string]*lab.Flood) {
	goals := map[*lab.Flood]int64{}
	for _, f := range floods {
		goals[f] = f.Sent.Load() + count
	}
	for f, goal := range goals {
		for f.Sent.Load() < goal {
			time.Sleep(pause)
		}
	}
}

func (s *site) waitGuarded(nodes ...*lab.Node) {
	s.t.Helper()
	for _, node := range nodes {
		lab.Eventually(s.t, func() error {
			got, err := status(node)
			if err == nil && !got.Guarded {
				err = errors.New("the guard is not on")
			}
			return err
		})
	}
}

func TestRepliesStopWithThePermission(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	db, near, far, jailed := s.addPod(0, asDB), s.addPod(0, asTrusted), s.addPod(1, asTrusted), s.addPod(0)
	stranger := s.addPod(1)

	// These begin while there are no rules.
	early := map[string]*lab.Flood{
		"to a stranger":    stranger.Subscribe(db.Host, lab.IPv4, pause),
		"from outside":     jailed.Subscribe(s.Outside, lab.IPv4, pause),
		"from the node":    jailed.Subscribe(jailed.Node.Host, lab.IPv6, pause),
		"from another pod": jailed.Subscribe(far.Host, lab.IPv6, pause),
	}
	s.waitArrivals(true, early)
	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy("jail", jailedReachNothing)
	s.setRole(jailed, "jailed")
	s.waitArrivals(false, early)

	allowed := map[string]*lab.Flood{
		"on the bridge": near.Subscribe(db.Host, lab.IPv6, pause),
		"across nodes":  far.Subscribe(db.Host, lab.IPv4, pause),
	}
	toNode := map[string]*lab.Flood{"to its node": db.Node.Subscribe(db.Host, lab.IPv4, pause)}
	s.waitArrivals(true, allowed)
	s.putPolicy("db", denyAll)
	s.waitArrivals(false, allowed)
	s.waitArrivals(true, toNode)
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitArrivals(true, allowed)
}

func TestAConnectionOnTheFastPathStopsBothWays(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{})
	node, db, far := s.nodes[0], s.addPod(0, asDB), s.addPod(1)
	stops := func(revoke func()) {
		t.Helper()
		requests, replies := far.Converse(db.Host, lab.IPv4, pause)
		floods := map[string]*lab.Flood{"requests": requests, "replies": replies}
		s.waitArrivals(true, floods)
		revoke()
		s.waitPod(db, func(p enforcer.PodStatus) bool { return len(p.Ingress) == 1 })
		// A busy machine can only make these waits longer, and so the check less strict.
		time.Sleep(time.Second)
		s.waitSent(100, floods)
		before := requests.Received.Load() + replies.Received.Load()
		s.waitSent(300, floods)
		requests.Stop()
		replies.Stop()
		if late := requests.Received.Load() + replies.Received.Load() - before; late > 0 {
			t.Errorf("%d datagrams arrived over a second after the rules changed", late)
		}
	}
	stops(func() {
		if !strings.Contains(os.Getenv("TWILL_AGENT_FLAGS"), "--fast-path=off") {
			node.WaitFastPath()
		}
		s.putPolicy("db", onlyTrustedReachDB)
	})

	// This one begins while the rules are missing. Conntrack is then off too, and
	// will take either end for the client.
	s.putPolicy("db", `{podSelector: {matchLabels: {role: db}}, policyTypes: [Ingress, Egress]}`)
	s.setRole(db, "none")
	s.waitPod(db, func(p enforcer.PodStatus) bool { return len(p.Ingress) == 0 })
	node.Agent.Kill()
	node.Sh("nft flush ruleset")
	s.setRole(db, "db")
	stops(node.Agent.Start)
}

func TestNothingDeniedPassesAFlush(t *testing.T) {
	t.Parallel()
	tryFlushes(newSite(t, 2, lab.Options{Families: lab.DualStack}), 16)
}

// Before Linux 6.6, or with no BPF file system, the guard is a qdisc's filter.
func TestNothingDeniedPassesAFlushWithoutTCX(t *testing.T) {
	t.Parallel()
	tryFlushes(newSite(t, 2, lab.Options{Families: lab.DualStack, Flags: []string{"--bpf-dir=/nowhere"}}), 2)
}

func tryFlushes(s *site, flushes int) {
	node := s.nodes[0]
	db, jailed, friend, near, far := s.addPod(0, asDB), s.addPod(0, asJailed), s.addPod(0, asTrusted), s.addPod(0), s.addPod(1)
	revoked := far.Subscribe(db.Host, lab.IPv4, pause)
	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy("jail", jailedReachNothing)
	s.waitGuarded(node)
	s.waitArrivals(false, map[string]*lab.Flood{"revoked": revoked})
	revoked.Received.Store(0)

	denied := map[string]*lab.Flood{
		"a revoked stream":   revoked,
		"in, on the bridge":  near.Flood(db.Host, lab.IPv4, pause),
		"in, across nodes":   far.Flood(db.Host, lab.IPv6, pause),
		"out, on the bridge": jailed.Flood(near.Host, lab.IPv6, pause),
		"out, to a far pod":  jailed.Flood(far.Host, lab.IPv4, pause),
		"out, to a far node": jailed.Flood(far.Node.Host, lab.IPv4, pause),
	}
	holds := func(when string) {
		s.t.Helper()
		s.waitArrivals(false, denied)
		for name, f := range denied {
			if leaked := f.Received.Swap(0); leaked > 0 {
				s.t.Errorf("%s: %s: %d of %d datagrams arrived", when, name, leaked, f.Sent.Load())
			}
		}
	}
	repaired := func() error {
		if tables := node.Run("nft", "list", "tables"); strings.Count(tables, "twill-policy") != 2 {
			return fmt.Errorf("the tables are:\n%s", tables)
		}
		return nil
	}

	for range flushes {
		node.Sh("nft flush ruleset")
		lab.Eventually(s.t, repaired)
	}
	node.Sh("nft flush chain inet twill-policy forward-ingress")
	node.Sh("nft delete table inet twill-policy")
	node.Sh("sysctl -w net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0; ip link set cni0 type bridge nf_call_iptables 0 nf_call_ip6tables 0")
	lab.Reach(s.t, friend, db)
	holds("with the agent up")

	node.Agent.Kill()
	node.Sh("nft flush ruleset; ip neigh flush dev cni0")
	denied["out, to its node"] = jailed.Flood(node.Host, lab.IPv4, pause)
	holds("with the agent down")
	// Open pods go on as before, and kubelet's probes are answered.
	lab.Mesh(s.t, near, friend, far)
	for _, family := range lab.DualStack {
		node.WaitDial("tcp", db.Echo(family))
		node.WaitDial("tcp", jailed.Echo(family))
	}

	node.Agent.Start()
	lab.Reach(s.t, friend, db)
	holds("after the agent's return")

	s.deletePolicy("db")
	s.deletePolicy("jail")
	s.waitArrivals(true, denied)
	lab.Eventually(s.t, func() error {
		if hasRules(node) {
			return errors.New("the guard outlives the last policy")
		}
		return nil
	})
}

func TestAnOldSavedRulesetLeaksNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	node, db, jailed, near, far := s.nodes[0], s.addPod(0, asDB), s.addPod(0), s.addPod(0, asTrusted), s.addPod(1, asTrusted)
	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy("jail", jailedReachNothing)
	s.waitGuarded(node)
	floods := map[string]*lab.Flood{
		"in, on the bridge":  near.Flood(db.Host, lab.IPv4, pause),
		"in, across nodes":   far.Flood(db.Host, lab.IPv6, pause),
		"out, on the bridge": jailed.Flood(near.Host, lab.IPv6, pause),
		"out, across nodes":  jailed.Flood(far.Host, lab.IPv4, pause),
	}
	s.waitArrivals(true, floods)
	node.WriteFile("/run/saved.nft", "flush ruleset\n"+node.Run("nft", "list", "ruleset"))
	s.setRole(near, "former")
	s.setRole(far, "former")
	s.setRole(jailed, "jailed")
	s.waitArrivals(false, floods)

	// The guard follows the rules a moment later, and only a load shows that it has.
	leaks := func() (err error) {
		for _, f := range floods {
			f.Received.Store(0)
		}
		node.Agent.Signal(syscall.SIGSTOP)
		node.Sh("nft -f /run/saved.nft")
		s.waitSent(100, floods)
		for name, f := range floods {
			if leaked := f.Received.Load(); leaked > 0 {
				err = fmt.Errorf("%s: %d datagrams arrived", name, leaked)
			}
		}
		lab.Mesh(t, near, far)
		node.Agent.Signal(syscall.SIGCONT)
		s.waitArrivals(false, floods)
		return err
	}
	lab.Eventually(t, leaks)
	s.must(leaks())
	s.setRole(near, "trusted")
	lab.Reach(t, near, db)
}

func TestASavedRulesetLoads(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{Families: lab.DualStack})
	node, db, friend, stranger := s.nodes[0], s.addPod(0, asDB), s.addPod(0, asTrusted), s.addPod(0)
	node.Sh("ip route add 10.8.0.0/24 via %s; ip route add fd00:8::/64 via %s", db.IP(lab.IPv4), db.IP(lab.IPv6))
	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy("all-forms", `{podSelector: {matchLabels: {role: db}}, egress: [
		{to: [{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.8/29]}}, {ipBlock: {cidr: "2001:db8::/32"}}], ports: [{port: 80, endPort: 90}, {protocol: SCTP}]},
		{to: [{namespaceSelector: {}}], ports: [{port: web}, {port: 53, protocol: UDP}]}]}`)
	s.waitPod(db, func(p enforcer.PodStatus) bool { return len(p.Egress) == 1 })
	s.eventually(s.denied(stranger, db))
	saved := "flush ruleset\n" + node.Run("nft", "list", "ruleset")

	// At boot, none of the node's links is there yet.
	booting := lab.NewHost(t, "booting", sandbox.NewHost(t))
	for _, host := range []*lab.Host{booting, node.Host} {
		host.WriteFile("/run/saved.nft", saved)
		host.Sh("nft -f /run/saved.nft")
	}
	s.already(s.denied(stranger, db), s.allowed(friend, db))

	// What was loaded means the same, and the agent moves on from it.
	node.Agent.Kill()
	node.WriteFile("/run/saved.nft", "flush ruleset\n"+node.Run("nft", "list", "ruleset"))
	node.Sh("nft -f /run/saved.nft")
	s.eventually(s.denied(stranger, db), s.allowed(friend, db))
	lab.Reach(t, friend, db)
	s.setRole(friend, "former")
	node.Agent.Start()
	s.eventually(s.denied(friend, db))
}
