package ipsec

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"twill/internal/instance"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/lab/sandbox"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// The tests share the sandbox's network, so they take turns. They need no ESP.
func TestMain(m *testing.M) { sandbox.Main(m) }

var (
	addrOf = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

// A fixture is a backend with a real charon, and the pass that the loop would give it.
type fixture struct {
	*testing.T
	*ipsec
	pass *model.Pass
}

func newFixture(t *testing.T, options string) *fixture {
	sandbox.Tool(t, "/usr/lib/ipsec/charon")
	keys := subnet.ReadKeys("Backend", fmt.Appendf(nil, `{"PSK": %q%s}`, strings.Repeat("k", minPSKLen), options))
	f := &fixture{T: t, ipsec: New(keys).(*ipsec), pass: &model.Pass{
		Replanned: true, Listed: true, Peers: map[model.PeerKey]*model.Peer{},
		Node: model.Node{
			Networks: subnet.Networks{prefix("10.244.0.0/16"), prefix("fd00::/48")},
			// This IPv6 subnet looks like an IPv4 one to the netlink library.
			Subnets:  [2]netip.Prefix{prefix("10.244.1.0/24"), prefix("fd00::/64")},
			Underlay: [2]model.Underlay{{MTU: 1500, Address: addrOf("192.0.2.1"), Public: addrOf("192.0.2.1")}},
		},
	}}
	f.must(keys.Err())
	f.must(os.MkdirAll(instance.RunDir(), 0o700))
	log, jobs := slog.New(slog.NewTextHandler(t.Output(), nil)), job.NewRunner(t.Context(), func() {})
	_, err := f.Start(subsystem.Env{Log: log, Journal: journal.New(log), Jobs: jobs})
	f.must(err)
	f.program, err = findCharon()
	f.must(err)
	jobs.New().Submit(func(ctx context.Context) error { return f.Watch(ctx, func() {}) })
	t.Cleanup(func() {
		jobs.Wait()
		f.sh("ip xfrm policy flush; ip route flush table main")
	})
	return f
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) sh(script string) string {
	f.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		f.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// setPeer gives a name the subnets with a number, or with zero takes it away.
func (f *fixture) setPeer(name string, number int) {
	lease := &subnet.Lease{Name: name, Endpoints: [2]subnet.Endpoint{
		{Subnet: prefix(fmt.Sprintf("10.244.%d.0/24", number)), PublicIP: addrOf("192.0.2.2")}, {Subnet: prefix(fmt.Sprintf("fd00:0:0:%d::/64", number))},
	}}
	for _, family := range subnet.Families {
		key := model.PeerKey{Name: name, Family: family}
		if f.pass.Peers[key] = (&model.Peer{Lease: lease}); number == 0 {
			delete(f.pass.Peers, key)
		}
		f.pass.Changed = append(f.pass.Changed, model.PeerChange{PeerKey: key})
	}
}

// syncUntil runs passes until the error of one satisfies done.
func (f *fixture) syncUntil(what string, done func(error) bool) {
	f.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		err := f.Sync(f.pass)
		if f.pass.Replanned, f.pass.Changed = false, nil; done(err) {
			return
		} else if time.Now().After(deadline) {
			f.Fatalf("waiting for %s: %v\n%s", what, err, f.sh("ip xfrm policy"))
		}
	}
}

func (f *fixture) awaitError(text string) {
	f.Helper()
	f.syncUntil(text, func(err error) bool { return strings.Contains(fmt.Sprint(err), text) })
}

// awaitPolicies counts those that ip shows with a text.
func (f *fixture) awaitPolicies(text string, count int) {
	f.Helper()
	f.syncUntil(fmt.Sprint(count, " policies with ", text), func(err error) bool {
		return err == nil && strings.Count(f.sh("ip -o xfrm policy"), text) == count
	})
}

func TestPoliciesFollowPeersAndAreRepaired(t *testing.T) {
	f := newFixture(t, "")
	const others = "src 10.244.1.0/24 dst 198.51.100.0/24"
	f.sh("ip xfrm policy add " + others + " dir out tmpl src 192.0.2.1 dst 192.0.2.9 proto esp reqid 11 mode tunnel")
	f.setPeer("a", 2)
	f.awaitPolicies("if_id", 6)
	f.awaitPolicies("action block", 4)

	f.sh("ip xfrm policy update src 10.244.2.0/24 dst 10.244.1.0/24 dir fwd; ip xfrm policy delete src fd00:0:0:2::/64 dst fd00::/64 dir in")
	f.awaitPolicies("action block", 4)
	f.env.Journal.Flush()
	if _, totals := f.env.Journal.Repairs(); totals[policyKind] != 2 {
		t.Errorf("the repairs are %v, want two", totals)
	}

	t.Log("another backend may deliver during a change")
	f.pass.Plan.Changing, f.pass.Replanned = true, true
	f.awaitPolicies("action block", 0)

	t.Log("a subnet moves to another lease, which then goes")
	f.setPeer("a", 0)
	f.setPeer("0", 2)
	f.awaitPolicies("if_id", 6)
	f.setPeer("0", 0)
	f.pass.Listed = false
	f.awaitPolicies("if_id", 6)
	f.pass.Listed = true
	f.awaitPolicies("if_id", 0)

	f.setPeer("a", 3)
	f.awaitPolicies("if_id", 6)
	removal := &subsystem.Removal{}
	f.must(f.Remove(t.Context(), removal))
	f.must(removal.Finish())
	if left := f.sh("ip -o xfrm policy; find /run -name 'charon*' -o -name 'strongswan*'"); strings.Count(left, "\n") != 1 || !strings.Contains(left, others) {
		t.Errorf("want only the other program's policy to be left, got:\n%s", left)
	}
}

func TestFlannelsPolicyStaysUntilARouteReplacesIt(t *testing.T) {
	f := newFixture(t, "")
	f.sh(`ip link set lo up; ip route add default dev lo
		ip xfrm policy add src 10.244.1.0/24 dst 10.244.2.0/24 dir out tmpl src 192.0.2.1 dst 192.0.2.2 proto esp reqid 11 mode tunnel`)
	f.setPeer("a", 2)
	f.awaitError("the route that replaces Flannel's policy")
	f.sh(fmt.Sprint("ip route add 10.244.0.0/16 dev lo proto ", kernel.RouteProtocol))
	f.awaitPolicies("reqid 11 ", 0)
}

func TestWhatKeepsCharonFromWorkingIsNamed(t *testing.T) {
	f := newFixture(t, `, "ESPProposal": "aes128gcm16-nonsense"`)
	other, err := net.ListenUDP("udp", &net.UDPAddr{Port: natTraversalPort})
	f.must(err)
	f.awaitError("UDP port 4500 is in use")
	f.must(other.Close())
	f.awaitError(`Backend.ESPProposal "aes128gcm16-nonsense"`)
}

func TestSessionIsTheNewestChild(t *testing.T) {
	old := ikeSA{Initiator: true, Children: map[string]childSA{"a": {ID: 1, ReqID: 70, State: "INSTALLED", SPIIn: "c1", Age: 600}}}
	for name, test := range map[string]struct {
		initiator bool
		child     childSA
		reqID     uint32
		settled   bool
	}{
		"the initiator knows that both ends have it": {true, childSA{State: "INSTALLED"}, 80, true},
		"the responder does not":                     {false, childSA{State: "INSTALLED"}, 80, false},
		"until a packet comes":                       {false, childSA{State: "INSTALLED", PacketsIn: 1}, 80, true},
		"or some time has passed":                    {false, childSA{State: "INSTALLED", Age: settleSeconds}, 80, true},
		"one that is going does not count":           {false, childSA{State: "DELETING"}, 70, true},
	} {
		test.child.ID, test.child.ReqID = 2, 80
		s := sessionOf([]ikeSA{{Initiator: test.initiator, Children: map[string]childSA{"b": test.child}}, old}, time.Now())
		if s.reqID != test.reqID || s.settled != test.settled || !slices.Contains(s.inbound, 0xc1) {
			t.Errorf("%s: got %+v", name, s)
		}
	}
}

func TestHandshakeBeginsWithNoSessionOrAnOldOne(t *testing.T) {
	now := time.Now()
	aged := func(age time.Duration) session { return session{reqID: 1, settled: true, handshake: now.Add(-age)} }
	l := newLoaded(connection{})
	for _, s := range []session{{}, aged(renewTime + renewSpread)} {
		if due, initiate := l.schedule(s, now); !initiate || due.Sub(now) > time.Second {
			t.Errorf("%+v: no handshake begins, or the next try is at %s", s, due)
		}
		if _, initiate := l.schedule(s, now.Add(-time.Nanosecond)); initiate {
			t.Errorf("%+v: a second handshake begins at once", s)
		}
		// Flannel rekeys within the hour, and should stay the one to do it.
		if due, initiate := l.schedule(aged(time.Hour), now); initiate || !due.After(now) || due.Sub(now) > lifeTime/4 {
			t.Errorf("a session of an hour is renewed at %s", due)
		}
	}
}

func TestAnOldSessionIsDeletedBeforeItExpires(t *testing.T) {
	now := time.Now()
	aged := func(id uint32, age time.Duration) ikeSA {
		return ikeSA{State: "ESTABLISHED", Children: map[string]childSA{"": {ID: id, ReqID: id, State: "INSTALLED", Age: int(age.Seconds())}}}
	}
	due, _ := newLoaded(connection{}).schedule(sessionOf([]ikeSA{aged(1, renewTime+time.Minute), aged(2, time.Minute)}, now), now)
	age := renewTime + time.Minute + due.Sub(now)
	if age >= lifeTime || !aged(1, age).isSpent() || aged(1, age-time.Second).isSpent() {
		t.Errorf("the next look is at the age of %s, and finds it spent: %t", age, aged(1, age).isSpent())
	}
	if !(ikeSA{State: "ESTABLISHED"}).isSpent() || (ikeSA{State: "CONNECTING"}).isSpent() {
		t.Error("an SA with no child is spent once it is established, and only then")
	}
}
