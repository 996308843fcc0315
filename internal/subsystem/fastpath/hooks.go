package fastpath

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// A pod gets its programs once it is busy, and not before. Attaching them and
// taking them away holds up every change to the node's links, so a pod that is
// starting, or that has nothing to gain, is left alone.
const (
	// A pod is busy if it sends or receives so many packets within busyLooks,
	// which come at the agent's heartbeat. It receives all that the bridge floods while its neighbours start.
	busyLooks    = 6
	busySent     = 50
	busyReceived = 5000
)

// hooks keeps the programs on the interfaces that should have them.
type hooks struct {
	programs *programs
	attacher attacher
	log      *slog.Logger
	publish  func([]Interface)
	events   linkEvents
	work     chan struct{}

	mu     sync.Mutex
	layout layout
	ports  map[int]*port
	looks  int
	// carried is the programs' count of packets at the last look.
	carried uint64
}

// A port is an interface with a role.
type port struct {
	Interface
	wanted, queued bool
	// These are the pod's counts of packets when the present run of looks began.
	sent, received uint64
	// chains holds its tcx programs at the last look, for each of sides.
	chains [2][]link.AttachedProgram
}

func newHooks(programs *programs, bpfDir string, log *slog.Logger, publish func([]Interface)) (*hooks, error) {
	attacher, err := newAttacher(bpfDir)
	if err != nil {
		return nil, err
	}
	return &hooks{programs: programs, attacher: attacher, log: log, publish: publish, work: make(chan struct{}, 1), ports: map[int]*port{}}, nil
}

func (h *hooks) close() { h.attacher.netlink.Close() }

func (h *hooks) run(ctx context.Context, layouts <-chan layout) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return h.events.watch(ctx, h.programs.relearn) })
	group.Go(func() error {
		for {
			h.mu.Lock()
			h.findChangedChains()
			h.update(ctx)
			h.mu.Unlock()
			select {
			case <-ctx.Done():
				return nil
			case l := <-layouts:
				h.mu.Lock()
				h.lay(l)
				h.mu.Unlock()
			case <-h.work:
			}
		}
	})
	return group.Wait()
}

// look is for the agent's heartbeat. It never blocks, and on an idle node it
// seldom wakes run: while the programs carry nothing, no other program can miss a packet.
func (h *hooks) look() {
	if !h.mu.TryLock() {
		return
	}
	defer h.mu.Unlock()
	h.findBusyPods()
	before, totals := h.carried, h.programs.totals()
	h.carried = totals.Packets + totals.Wrapped
	// They also carry nothing once somebody has taken them away.
	if h.carried != before || h.events.pending() || h.looks%busyLooks == 0 {
		select {
		case h.work <- struct{}{}:
		default:
		}
	}
}

func (h *hooks) lay(l layout) {
	isQueued := func(index int) bool { return h.ports[index] != nil && h.ports[index].queued }
	if err := h.programs.configure(l, isQueued); err != nil {
		h.log.Warn("configuring the fast path", "error", err)
	}
	if l.tunnels != h.layout.tunnels || !slices.Equal(l.underlays, h.layout.underlays) || !slices.Equal(l.bridges, h.layout.bridges) {
		h.events.doubtAll()
	}
	h.layout = l
}

func (h *hooks) findBusyPods() {
	h.looks++
	var counts procfs.NetDev
	for index, p := range h.ports {
		if p.wanted {
			continue
		}
		if counts == nil {
			// One read covers every link, at a tenth of the cost of a netlink dump.
			self, err := procfs.Self()
			if err == nil {
				counts, err = self.NetDev()
			}
			if err != nil {
				return
			}
		}
		count, found := counts[p.Name]
		if found && (count.RxPackets >= p.sent+busySent || count.TxPackets >= p.received+busyReceived) {
			p.wanted = true
			h.events.doubt(index)
		}
		if found && h.looks%busyLooks == 0 {
			p.sent, p.received = count.RxPackets, count.TxPackets
		}
	}
}

// findChangedChains asks, because the kernel does not announce a tcx program.
func (h *hooks) findChangedChains() {
	for index, p := range h.ports {
		if !p.wanted {
			continue
		}
		for i, s := range sides {
			if now := chain(index, s); !slices.Equal(now, p.chains[i]) {
				p.chains[i] = now
				h.events.doubt(index)
			}
		}
	}
}

// update looks again at the interfaces that are in doubt.
func (h *hooks) update(ctx context.Context) {
	doubted, all := h.events.take()
	if len(doubted) == 0 && !all {
		return
	}
	found, err := h.attacher.read(doubted, all)
	if err != nil {
		h.events.doubtAll() // Links came and went during the dump.
		return
	}
	if all {
		doubted = slices.Concat(h.attacher.pinned(), slices.Collect(maps.Keys(h.ports)))
	}
	for _, index := range doubted {
		if _, exists := found[index]; !exists {
			h.forget(index)
		}
	}
	for index, d := range found {
		if ctx.Err() == nil {
			h.updatePort(index, d)
		}
	}

	var interfaces []Interface
	for _, p := range h.ports {
		if p.wanted {
			interfaces = append(interfaces, p.Interface)
		}
	}
	slices.SortFunc(interfaces, func(a, b Interface) int { return cmp.Compare(a.Name, b.Name) })
	h.publish(interfaces)
}

func (h *hooks) forget(index int) {
	_ = h.programs.Pods.Delete(uint32(index)) // Most links were never in it.
	_ = h.attacher.unpin(index)               // A pin that is left holds nothing up.
	delete(h.ports, index)
}

func (h *hooks) updatePort(index int, d device) {
	attrs, role := d.link.Attrs(), h.layout.roleOf(d.link)
	if role == bystander {
		_ = h.attacher.detach(d) // The programs find no pod's packets there.
		h.forget(index)
		return
	}
	p := h.ports[index]
	if p == nil {
		p = &port{wanted: role != podRole || h.attacher.attached(d)}
		if attrs.Statistics != nil {
			p.sent, p.received = attrs.Statistics.RxPackets, attrs.Statistics.TxPackets
		}
		h.ports[index] = p
	}
	p.Name, p.queued = attrs.Name, d.queued
	if !p.wanted {
		return
	}

	var err error
	switch role {
	case podRole:
		err = h.hookPod(d)
	case tunnelRole:
		h.lay(h.layout) // Its offloads or its queue may have changed.
		err = h.attacher.attach(d, [2]*ebpf.Program{h.programs.FromTunnel, h.programs.ToTunnel})
	default:
		err = h.attacher.attach(d, [2]*ebpf.Program{h.programs.FromUnderlay, h.programs.ToUnderlay})
	}
	h.programs.relearn()
	var obstacle string
	if err != nil {
		obstacle = err.Error()
		_ = h.attacher.detach(d) // One program without the other does nothing.
	}
	if obstacle != "" && obstacle != p.Obstacle && !errors.Is(err, unix.ENODEV) {
		h.log.Info("an interface stays on the slow path", "interface", p.Name, "reason", obstacle)
	}
	p.Obstacle = obstacle
}

func (h *hooks) hookPod(d device) error {
	index := uint32(d.link.Attrs().Index)
	var known bpfPod
	missing := h.programs.Pods.Lookup(index, &known) != nil

	// Delivering straight to the pod would skip its bandwidth limit and others' filters.
	// And until Linux 6.15 it would hand the pod the node's conntrack entry, which a
	// packet has if it has come through a bridge.
	pod := bpfPod{Delivery: bpfDeliveryDELIVERY_PEER, Mac: known.Mac}
	if d.queued || h.layout.bridgedUnderlay || h.attacher.sharesEgress(d) {
		pod.Delivery = bpfDeliveryDELIVERY_TRANSMIT
	}
	if missing {
		pod.Mac = h.learnedMAC(int(index))
	}
	if missing || pod != known {
		if err := h.programs.Pods.Put(index, pod); err != nil {
			return fmt.Errorf("adding it to the table of pods: %w", err)
		}
	}
	return h.attacher.attach(d, [2]*ebpf.Program{h.programs.FromPod, h.programs.ToPod})
}

// learnedMAC returns what the bridge has seen behind a port, if anything. The
// programs see it for themselves, but only once the pod sends.
func (h *hooks) learnedMAC(index int) [6]byte {
	entries, _ := h.attacher.netlink.NeighList(index, unix.AF_BRIDGE)
	for _, entry := range entries {
		if entry.State&netlink.NUD_PERMANENT == 0 && len(entry.HardwareAddr) == 6 {
			return [6]byte(entry.HardwareAddr)
		}
	}
	return [6]byte{}
}
