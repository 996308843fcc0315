package fastpath_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/subsystem"
	"twill/internal/subsystem/fastpath"
)

// restartWith restarts the agents with more flags, and waits until their fast
// paths are on, or off.
func (p *pair) restartWith(flags ...string) {
	for _, n := range p.nodes {
		n.Agent.Args = append(n.Agent.Args, flags...)
		n.Agent.Restart()
	}
	for _, n := range p.nodes {
		n.Agent.WaitLog("the fast path is o")
	}
}

func bothAttachments(t *testing.T, test func(t *testing.T, flags ...string)) {
	t.Parallel()
	t.Run("default", func(t *testing.T) { t.Parallel(); test(t) })
	t.Run("clsact", func(t *testing.T) { t.Parallel(); test(t, withoutPins) })
}

func remove(t *testing.T, n *lab.Node, dryRun bool) (removed []string) {
	t.Helper()
	removal := subsystem.Removal{
		Paths: subsystem.Paths{BPFDir: "/sys/fs/bpf"}, DryRun: dryRun, Removed: func(what string) { removed = append(removed, what) },
	}
	n.Must(func() error { return errors.Join(fastpath.New().Remove(t.Context(), &removal), removal.Finish()) })
	return removed
}

func waitRemoved(t *testing.T, n *lab.Node) {
	t.Helper()
	lab.Eventually(t, func() error {
		if left := remove(t, n, true); left != nil {
			return fmt.Errorf("%q is left", left)
		}
		return nil
	})
}

// Each agent brings its own programs and maps, so a restart is an upgrade.
func TestUpgradeAndRemovalUnderLoadLoseNothing(t *testing.T) {
	bothAttachments(t, func(t *testing.T, flags ...string) {
		p := newPair(t, lab.Options{Flags: flags})
		node, service := p.nodes[0], p.service(p.server.Echo(lab.IPv4))
		chats := startChats(t, p.client, service)
		waitAllFast(chats, p.nodes...)

		for _, stop := range []func(){node.Agent.Stop, node.Agent.Kill} {
			stop()
			chats[0].waitEchoes(10)
			node.Agent.Start()
			waitAllFast(chats, node)
		}
		listed := strings.Join(remove(t, node, true), "\n")
		if !strings.Contains(listed, "on eth0") || !strings.Contains(listed, "on flannel.1") || !strings.Contains(listed, "on "+vethOf(t, p.client)) {
			t.Errorf("a dry run lists:\n%s", listed)
		}
		waitAllFast(chats, node)

		// An interface drops what it sends in the instant that a qdisc is removed.
		if len(flags) > 0 || strings.Contains(node.Sh("tc qdisc"), "clsact") {
			chats[1].wantNoLoss()
			chats = chats[:1]
		}
		p.restartWith("--fast-path=off")
		waitRemoved(t, node)
		before := counter(node.Host, "forwarded")
		chats[0].waitEchoes(20)
		if seen := counter(node.Host, "forwarded") - before; seen < 38 {
			t.Errorf("netfilter saw %d packets of 20 echoes", seen)
		}
		if left := node.Sh("tc qdisc; ls /sys/fs/bpf"); strings.Contains(left, "clsact") || strings.Contains(left, "twill") {
			t.Errorf("something is left:\n%s", left)
		}
		for _, c := range chats {
			c.wantNoLoss()
		}
		p.wantNothingInvalid()
	})
}

// Adding a qdisc can cost a packet, and tcx needs none.
func TestAPodGetsItsProgramsWithoutLoss(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t, lab.Options{Etcd: true})
	p := coldPairOf(t, cluster, cluster.AddNodes(2)...)
	chats := startChats(t, p.client, p.server.Echo(lab.IPv4))
	makeBusy(t, p.client, p.server)
	waitAllFast(chats, p.nodes...)
	for _, c := range chats {
		if hasTCX() || c.LocalAddr().Network() == "tcp" {
			c.wantNoLoss()
		}
	}
}

func TestProgramsComeBackAndLeaveWithTheirPod(t *testing.T) {
	bothAttachments(t, func(t *testing.T, flags ...string) {
		p := newPair(t, lab.Options{Flags: flags})
		node, idle := p.nodes[0], p.nodes[0].AddPod()
		c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
		c.waitFast(node)
		if listed := strings.Join(remove(t, node, true), "\n"); strings.Contains(listed, vethOf(t, idle)) {
			t.Errorf("an idle pod has programs:\n%s", listed)
		}

		c.stop()
		node.Agent.Signal(unix.SIGSTOP)
		remove(t, node, false)
		node.Agent.Signal(unix.SIGCONT)
		c = chatOn(t, c.Conn)
		c.waitFast(node)

		node.Sh("ip link delete eth0")
		p.Underlay.Connect(node)
		c.waitEchoes(10)
		c.waitFast(node)

		c.stop()
		p.client.Remove()
		lab.Eventually(t, func() error {
			r, err := report(node)
			pins := node.Sh("find /sys/fs/bpf -name '*gress'")
			if must(t, err); !slices.Equal(r.Interfaces, []fastpath.Interface{{Name: "eth0"}, {Name: "flannel.1"}}) || strings.Count(pins, "\n") > 4 {
				return fmt.Errorf("it has %+v and the pins:\n%s", r.Interfaces, pins)
			}
			return nil
		})
	})
}

// The qdiscs are those that the bandwidth plugin adds.
func TestBandwidthLimitsSeeEveryPacket(t *testing.T) {
	bothAttachments(t, func(t *testing.T, flags ...string) {
		cluster := newCluster(t, lab.Options{Etcd: true, Flags: flags})
		p := coldPairOf(t, cluster, cluster.AddNodes(2)...)
		shaped, policed := vethOf(t, p.server), vethOf(t, p.client)
		p.nodes[1].Sh("tc qdisc add dev %s root tbf rate 100mbit burst 64k latency 1s", shaped)
		p.nodes[0].Sh("tc qdisc add dev %s ingress", policed)
		fromClient := countingFilter(t, p.nodes[0], policed, netlink.MakeHandle(0xffff, 0))

		c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
		makeBusy(t, p.client, p.server)
		c.waitFast(p.nodes[1])
		p.nodes[0].Agent.WaitLog("it has an ingress qdisc")
		c.waitEchoes(100)
		c.stop()

		packets := queuedPackets(t, p.nodes[1], shaped)
		if echoed := c.echoed.Load(); packets < echoed || fromClient() < echoed {
			t.Errorf("of %d packets, the ingress qdisc saw %d and the root qdisc %d", echoed, fromClient(), packets)
		}
	})
}

// The others come after twill, as they do when a node boots.
func TestOtherProgramsSeeEveryPacket(t *testing.T) {
	t.Parallel()
	kinds := map[string]func(t *testing.T, n *lab.Node, device string) []func() int64{
		"filters": func(t *testing.T, n *lab.Node, device string) []func() int64 {
			n.Sh("tc qdisc show dev %[1]s | grep -q clsact || tc qdisc add dev %[1]s clsact", device)
			return []func() int64{countingFilter(t, n, device, netlink.HANDLE_MIN_INGRESS), countingFilter(t, n, device, netlink.HANDLE_MIN_EGRESS)}
		},
	}
	if hasTCX() {
		kinds["tcx"] = func(t *testing.T, n *lab.Node, device string) []func() int64 {
			return []func() int64{countingLink(t, n, device, ebpf.AttachTCXIngress), countingLink(t, n, device, ebpf.AttachTCXEgress)}
		}
	}
	for kind, attach := range kinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			p := newPair(t, lab.Options{})
			node := p.nodes[0]
			c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
			c.waitFast(node)

			counts := slices.Concat(attach(t, node, "eth0"), attach(t, node, vethOf(t, p.client)))
			wantAllSeen := func() {
				for _, count := range counts {
					c.waitAllSeen(count)
				}
			}
			wantAllSeen()
			c.waitFast(node)
			wantAllSeen()
			p.restartWith("--fast-path=off")
			wantAllSeen()
		})
	}
}

// Carried packets skip these devices, so it takes the slow path to show them every packet.
func TestTrafficControlOnTheBridgeAndTheTunnelSeesEveryPacket(t *testing.T) {
	t.Parallel()
	type attach func(t *testing.T, n *lab.Node, device string) (count func() int64)
	kinds := map[string]attach{
		"a root qdisc": func(t *testing.T, n *lab.Node, device string) func() int64 {
			n.Sh("tc qdisc add dev %s root tbf rate 100mbit burst 64k latency 1s", device)
			return func() int64 { return queuedPackets(t, n, device) }
		},
		"a filter": func(t *testing.T, n *lab.Node, device string) func() int64 {
			n.Sh("tc qdisc show dev %[1]s | grep -q clsact || tc qdisc add dev %[1]s clsact", device)
			return countingFilter(t, n, device, netlink.HANDLE_MIN_EGRESS)
		},
	}
	if hasTCX() {
		kinds["tcx"] = func(t *testing.T, n *lab.Node, device string) func() int64 {
			return countingLink(t, n, device, ebpf.AttachTCXIngress)
		}
	}
	for kind, attach := range kinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			p := newPair(t, lab.Options{})
			c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
			c.waitFast(p.nodes...)
			for i, device := range []string{"cni0", "flannel.1"} {
				c.waitAllSeen(attach(t, p.nodes[i], device))
			}
			c.waitFast(p.nodes[1])
			wantStatus(t, p.nodes[0], "standing aside, because cni0 has")
		})
	}
}

// waitAllSeen waits until something counts each of the chat's packets in one direction.
func (c *chat) waitAllSeen(count func() int64) {
	c.t.Helper()
	lab.Eventually(c.t, func() error {
		before := count()
		c.waitEchoes(20)
		if seen := count() - before; seen < 18 {
			return fmt.Errorf("it saw %d of 20 packets", seen)
		}
		return nil
	})
}

func queuedPackets(t *testing.T, n *lab.Node, device string) (packets int64) {
	_, statistics, _ := strings.Cut(n.Sh("tc -s qdisc show dev %s root", device), "Sent")
	_, err := fmt.Sscanf(statistics, "%d bytes %d", new(int64), &packets)
	must(t, err)
	return packets
}

// countingProgram counts packets and passes them on.
func countingProgram(t *testing.T) (program *ebpf.Program, count func() int64) {
	counter, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	must(t, err)
	program, err = ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{
		asm.LoadMapValue(asm.R1, counter.FD(), 0),
		asm.Mov.Imm(asm.R2, 1),
		asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, int32(netlink.TC_ACT_UNSPEC)),
		asm.Return(),
	}})
	must(t, err)
	t.Cleanup(func() { _, _ = program.Close(), counter.Close() })
	return program, func() (packets int64) {
		must(t, counter.Lookup(uint32(0), &packets))
		return packets
	}
}

func countingFilter(t *testing.T, n *lab.Node, device string, parent uint32) (count func() int64) {
	program, count := countingProgram(t)
	must(t, n.Netlink().FilterAdd(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: linkOf(t, n, device).Index, Parent: parent, Protocol: unix.ETH_P_ALL},
		Fd:          program.FD(), Name: "counter", DirectAction: true,
	}))
	return count
}

func countingLink(t *testing.T, n *lab.Node, device string, side ebpf.AttachType) (count func() int64) {
	program, count := countingProgram(t)
	options := link.TCXOptions{Interface: linkOf(t, n, device).Index, Program: program, Attach: side}
	var attached link.Link
	n.Must(func() (err error) { attached, err = link.AttachTCX(options); return err })
	t.Cleanup(func() { _ = attached.Close() })
	return count
}

func TestAPassingErrorIsReportedAndRetried(t *testing.T) {
	t.Parallel()
	node := newCluster(t, lab.Options{Etcd: true}).AddNode(lab.NodeOptions{Stopped: true})
	const setting = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_unacknowledged"
	node.Sh("echo unreadable > /run/setting; mount --bind /run/setting %s", setting)
	node.Agent.Start()
	wantState := func(on, problem bool) {
		t.Helper()
		lab.Eventually(t, func() error {
			text, _ := node.Twill("status")
			if strings.Contains(text, " on: ") != on || strings.Contains(text, "fast path flows") != problem {
				return fmt.Errorf("the status is:\n%s", text)
			}
			return nil
		})
	}
	node.Agent.WaitLog("the fast path is off")
	wantState(false, true)
	node.Sh("echo 300 > /run/setting")
	wantState(true, false)
}

func TestWithoutItsCapabilitiesTheNodeSaysWhyOnce(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Options{Etcd: true})
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	agent := node.Agent
	agent.Path, agent.Args = sandbox.Tool(t, "setpriv"), append([]string{"--bounding-set=-bpf,-perfmon,-sys_admin", agent.Path}, agent.Args...)
	agent.Start()
	coldPairOf(t, c, node, c.AddNode())

	const reason = "lacks the capabilities BPF and PERFMON"
	agent.WaitLog(reason)
	if text, err := node.Twill("flows"); err != nil || !strings.Contains(text, reason) || strings.Count(agent.Log(), reason) != 1 {
		t.Errorf("twill flows says %q, %v, and the log:\n%s", text, err, agent.Log())
	}
}
