package backendset

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"twill/backend"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/peers"
	"twill/internal/subsystem"
	"twill/subnet"
)

// A simulated node does with a Set what the agent's loop does. Its plan and its
// peers' plans stand for the kernel, and so outlast a restart.
type simulated struct {
	t       *rapid.T
	cluster []*simulated
	node    model.Node
	dir     string

	config, last *subnet.Config
	set          *Set
	pass         model.Pass
	generation   int
	lease        subnet.Lease
	// inbox holds the peers' leases that it has yet to see, in order.
	inbox []subnet.Lease
	// refusal is what its kernel says to every peer's entries.
	refusal error
}

func newCluster(t *rapid.T, root string) []*simulated {
	cluster := make([]*simulated, 3)
	for i := range cluster {
		address := netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)})
		dir, _ := os.MkdirTemp(root, "")
		node := model.Node{
			Name: fmt.Sprint("node", i), Networks: subnet.Networks{netip.MustParsePrefix("10.244.0.0/16")},
			Subnets:  [2]netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 244, byte(i), 0}), 24)},
			Underlay: [2]model.Underlay{{Interface: "eth0", MTU: 1500, Address: address, Public: address}},
			Segments: model.Segments{{Range: netip.MustParsePrefix("192.0.2.0/24"), Interface: "eth0"}},
		}
		cluster[i] = &simulated{t: t, cluster: cluster, node: node, dir: dir, pass: model.Pass{Node: node, Listed: true, Host: &kernel.Host{}}}
	}
	return cluster
}

// A simulated node is its own Routes, since these backends learn none.
func (*simulated) Want(kernel.Entries)          {}
func (*simulated) Withdraw(kernel.Entries)      {}
func (n *simulated) Check(kernel.Entries) error { return n.refusal }

func (n *simulated) start(options string) {
	n.t.Log(n.node.Name, "starts with", options)
	config, err := subnet.ParseConfig("net-conf.json", []byte(`{"Backend":`+options+`}`))
	if err != nil {
		n.t.Fatal(err)
	}
	log := slog.New(slog.DiscardHandler)
	env := subsystem.Env{Paths: subsystem.Paths{StateDir: n.dir}, Log: log, Journal: journal.New(log), Jobs: job.NewRunner(n.t.Context(), func() {})}
	n.config, n.last, n.set, n.generation = config, n.config, New(env, n, peers.NewTable(env.Journal), false), -1
	n.inbox = nil
	for _, peer := range n.cluster {
		if peer != n && peer.lease.Name != "" {
			n.inbox = append(n.inbox, peer.lease)
		}
	}
	n.converge(len(n.inbox))
}

// converge makes a pass with so many of the waiting leases.
func (n *simulated) converge(news int) {
	s, pass, changes := n.set, &n.pass, subnet.Changes{}
	for _, lease := range n.inbox[:news] {
		changes[lease.Name] = &lease
	}
	n.inbox = n.inbox[news:]
	s.peers.Record(changes)
	s.Record(changes)
	plan, err := s.Plan(Inputs{Config: n.config, Last: n.last, Node: n.node, Found: backend.Found{Lease: n.lease, Host: pass.Host}, Listed: true})
	if err != nil {
		n.t.Fatal(err)
	}
	pass.Plan, pass.Replanned, n.generation = *plan, n.generation != s.Generation(), s.Generation()
	if pass.Replanned {
		s.peers.Replan(s, n.node, subnet.Lease{Name: n.node.Name})
	}
	if err := s.Choose(pass); err != nil {
		n.t.Fatal(err)
	}
	pass.Peers, pass.Changed = s.peers.Settle()
	pass.Host = &kernel.Host{}
	for _, device := range plan.Devices {
		link := device.Kind.Template(netlink.LinkAttrs{HardwareAddr: device.MAC[:]})
		pass.Host.Interfaces = append(pass.Host.Interfaces, kernel.Interface{Name: device.Name, Up: true, Link: link})
	}
	_, _ = s.Sync(pass) // None has state of its own.
	s.Finish(pass, true, true)

	claim := subnet.Claim{Endpoints: [2]subnet.Endpoint{{Subnet: n.node.Subnets[0], PublicIP: n.node.Underlay[0].Public}}}
	s.Describe(&claim)
	if lease := (subnet.Lease{Name: n.node.Name, Backend: claim.Backend, Endpoints: claim.Endpoints, Offers: claim.Offers}); !lease.Equal(n.lease) {
		n.lease = lease
		for _, peer := range n.cluster {
			if peer != n {
				peer.inbox = append(peer.inbox, lease)
			}
		}
	}
}

// reaches says why a packet from n would not arrive at a peer.
func (n *simulated) reaches(to *simulated) error {
	peer := n.pass.Peers[model.PeerKey{Name: to.node.Name}]
	if peer == nil {
		return fmt.Errorf("it is skipped: %v", n.set.peers.Skipped())
	}
	if !peer.Plan.Routes[0].OnLink {
		return nil
	}
	entry := peer.Plan.FDB[0]
	sender, _ := n.pass.Host.Interface(entry.Link)
	receiver, found := to.pass.Host.Interface(entry.Link)
	if !found || receiver.Link.(*netlink.Vxlan).Port != sender.Link.(*netlink.Vxlan).Port || kernel.MAC(receiver.Link.Attrs().HardwareAddr) != entry.MAC {
		return fmt.Errorf("nothing there receives %s", entry)
	}
	return nil
}

var simulatedBackends = []string{
	`{"Type":"vxlan"}`, `{"Type":"host-gw"}`, `{"Type":"vxlan","VNI":2}`, `{"Type":"vxlan","DirectRouting":true}`,
	`{"Type":"vxlan","Port":4789}`, `{"Type":"vxlan","Port":4790}`, `{"Type":"vxlan","MTU":1400}`,
}

// Agents restart in any order, with a configuration that may change again before
// they are done. Leases arrive late, though within drainTime.
func TestEveryPairStaysConnectedAndEveryChangeEnds(t *testing.T) {
	root := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			cluster := newCluster(t, root)
			anyNode, anyBackend := rapid.IntRange(0, len(cluster)-1), rapid.SampledFrom(simulatedBackends)
			configured, started := anyBackend.Draw(t, "backend"), false
			check := func() {
				for _, from := range cluster {
					for _, to := range cluster {
						if err := from.reaches(to); started && from != to && err != nil {
							t.Fatalf("%s to %s: %v\n%s\n%s", from.node.Name, to.node.Name, err, from.lease.Offers, to.lease.Offers)
						}
					}
				}
			}
			wait := func() {
				for again := true; again; again = slices.ContainsFunc(cluster, func(n *simulated) bool { return len(n.inbox) > 0 }) {
					for _, n := range cluster {
						n.converge(len(n.inbox))
						check()
					}
				}
				time.Sleep(drainTime / 2)
			}
			for _, n := range cluster {
				n.start(configured)
			}
			wait()
			started = true
			t.Repeat(map[string]func(*rapid.T){
				"configure": func(t *rapid.T) { configured = anyBackend.Draw(t, "backend") },
				"restart":   func(t *rapid.T) { cluster[anyNode.Draw(t, "node")].start(configured) },
				"restart all": func(*rapid.T) {
					for _, n := range cluster {
						n.start(configured)
						check()
					}
				},
				"deliver": func(t *rapid.T) {
					n := cluster[anyNode.Draw(t, "node")]
					n.converge(rapid.IntRange(0, len(n.inbox)).Draw(t, "leases"))
				},
				"wait": func(*rapid.T) { wait() },
				"":     func(*rapid.T) { check() },
			})
			for _, n := range cluster {
				n.start(configured)
			}
			for range 30 {
				wait()
			}
			for _, n := range cluster {
				if left, _ := os.ReadDir(n.dir); n.set.Changing() || n.lease.Offers != "" || len(left) > 0 {
					t.Fatalf("the change never ends:\n%s\n%s\n%s", cluster[0].lease.Offers, cluster[1].lease.Offers, cluster[2].lease.Offers)
				}
			}
		})
	})
}

func TestOldBackendStaysWhileANewRouteIsRefused(t *testing.T) {
	root := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			cluster := newCluster(t, root)
			runs := func(want int) {
				for range 10 {
					for _, n := range cluster {
						n.converge(len(n.inbox))
					}
					time.Sleep(drainTime)
				}
				for _, n := range cluster {
					if len(n.set.running) != want {
						t.Fatalf("%s runs %d backends, want %d", n.node.Name, len(n.set.running), want)
					}
				}
			}
			for _, n := range cluster {
				n.start(`{"Type":"vxlan"}`)
			}
			runs(1)
			stuck := cluster[rapid.IntRange(0, len(cluster)-1).Draw(t, "node")]
			stuck.refusal = unix.EINVAL
			for _, n := range cluster {
				n.start(`{"Type":"host-gw"}`)
			}
			runs(2)
			stuck.refusal = nil
			runs(1)
		})
	})
}

// Agents take a new MTU in any order, and hear of each other late.
func TestNoPodSendsMoreThanAnotherAccepts(t *testing.T) {
	root := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		cluster := newCluster(t, root)
		start := func(n *simulated, mtu int) { n.start(fmt.Sprintf(`{"Type":"vxlan","MTU":%d}`, mtu+50)) }
		mtus := rapid.SliceOfN(rapid.IntRange(1300, 1302), 3, 3).Draw(t, "MTUs")
		for _, n := range cluster {
			start(n, mtus[0])
		}
		for _, mtu := range mtus[1:] {
			stale := rapid.Permutation([]int{0, 1, 2}).Draw(t, "order")
			unsettled := func(n *simulated) bool { return len(n.inbox) > 0 || n.set.Changing() || n.lease.Offers != "" }
			for step := 0; len(stale) > 0 || slices.ContainsFunc(cluster, unsettled); step++ {
				switch n := cluster[step%len(cluster)]; {
				case step > 100:
					t.Fatalf("the change never ends: %s", n.lease.Offers)
				case len(stale) > 0 && (step > 30 || rapid.Bool().Draw(t, "restart")):
					start(cluster[stale[0]], mtu)
					stale = stale[1:]
				case step > 30:
					n.converge(len(n.inbox))
				default:
					n.converge(rapid.IntRange(0, len(n.inbox)).Draw(t, "leases"))
				}
				for _, from := range cluster {
					for _, to := range cluster {
						if sends := from.pass.Plan.MTU; sends > to.pass.Plan.ReceiveMTU || sends > from.pass.Plan.Devices[0].MTU {
							t.Fatalf("%s has the plan %+v, and %s %+v", from.node.Name, from.pass.Plan, to.node.Name, to.pass.Plan)
						}
					}
				}
			}
			for _, n := range cluster {
				if plan := n.pass.Plan; plan.MTU != mtu || plan.ReceiveMTU != mtu || plan.Devices[0].MTU != mtu {
					t.Fatalf("%s ends with %+v, want the MTU %d", n.node.Name, plan, mtu)
				}
			}
		}
	})
}

func TestUnreadableOrStaleOffersCountAsNone(t *testing.T) {
	for text, want := range map[string]int{
		`[{"Type":"vxlan","Role":"old"},{"Type":"wireguard","Role":"target"}]`: 2,
		`[{"Type":"wireguard","Role":"target"}]`:                               0,
		`[]`:                                                                   0, `null`: 0, `{`: 0, `[{"Type":"vxlan","VNI":"1"}]`: 0,
	} {
		if got := parseOffers(subnet.Lease{Backend: "vxlan", Offers: text}); len(got) != want {
			t.Errorf("%s gives %+v, want %d offers", text, got, want)
		}
	}
}
