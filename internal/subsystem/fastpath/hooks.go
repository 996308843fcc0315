package fastpath

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/linux/tc"
	"twill/internal/model"
)

// hooks keeps the programs on the interfaces that should have them.
type hooks struct {
	programs *programs
	attacher *tc.Attacher
	log      *slog.Logger

	layout layout
	// pods indexes endpoints by port.
	endpoints *model.Endpoints
	pods      map[int]model.Endpoint
	ports     map[int]*port
	// counted is when the pods' counters were last read.
	counted time.Time
	// changes holds the links that have to be read again.
	changes kernel.LinkChanges
}

// A port is an underlay, a VXLAN device or a pod's veth.
type port struct {
	Interface
	// wanted says that it should have the programs.
	wanted, attached, queued bool
	traffic                  podTraffic
	// chains holds its tcx programs as last seen, for each of tc.Sides.
	chains [2][]link.AttachedProgram
}

func newHooks(programs *programs, attacher *tc.Attacher, log *slog.Logger) *hooks {
	return &hooks{programs: programs, attacher: attacher, log: log, ports: map[int]*port{}, changes: kernel.LinkChanges{All: true}}
}

// update brings the hooks in step. What fails stays among the changes, for the next try.
func (h *hooks) update(ctx context.Context, l layout, changes kernel.LinkChanges, endpoints func() (*model.Endpoints, error)) error {
	h.changes.Merge(changes)
	if !l.equal(h.layout) {
		h.layout, h.changes.All = l, true
	}
	if err := h.readPods(endpoints); err != nil {
		return err
	}
	if err := h.updatePorts(ctx); err != nil {
		return err
	}
	h.findChangedChains()
	return errors.Join(h.findBusyPods(), h.updatePorts(ctx))
}

func (h *hooks) readPods(endpoints func() (*model.Endpoints, error)) error {
	table, err := endpoints()
	if err != nil || table == h.endpoints {
		return err
	}
	h.endpoints = table
	pods := map[int]model.Endpoint{}
	for _, pod := range table.List {
		pods[pod.Port] = pod
		if known, found := h.pods[pod.Port]; !found || known.MAC != pod.MAC {
			h.changes.Add(pod.Port)
		}
	}
	for index := range h.pods {
		if _, found := pods[index]; !found {
			h.changes.Add(index)
		}
	}
	h.pods = pods
	return nil
}

func (h *hooks) findChangedChains() {
	for index, p := range h.ports {
		if !p.wanted {
			continue
		}
		for i, side := range tc.Sides {
			if !slices.Equal(tc.Chain(index, side), p.chains[i]) {
				h.changes.Add(index)
			}
		}
	}
}

func (h *hooks) updatePorts(ctx context.Context) (errs error) {
	if !h.changes.Any() {
		return nil
	}
	found, err := h.attacher.Read(h.changes)
	if err != nil {
		return err
	}
	changed := h.changes.Indexes
	if h.changes.All {
		changed = slices.Concat(h.attacher.Pinned(), slices.Collect(maps.Keys(h.ports)))
	}
	h.changes = kernel.LinkChanges{}
	for _, index := range changed {
		if _, exists := found[index]; !exists {
			h.forget(index)
		}
	}
	for index, d := range found {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err := h.updatePort(d); err != nil {
			h.changes.Add(index)
			errs = errors.Join(errs, fmt.Errorf("attaching the programs to %s: %w", d.Link.Attrs().Name, err))
		}
	}
	return errs
}

func (h *hooks) forget(index int) {
	_ = h.programs.Pods.Delete(uint32(index)) // Most links were never in it.
	_ = h.attacher.Unpin(index)               // A pin that is left holds nothing up.
	delete(h.ports, index)
}

func (h *hooks) updatePort(d tc.Device) error {
	index, attrs := d.Index(), d.Link.Attrs()
	pod, isPod := h.pods[index]
	if slices.Contains(h.layout.unused, index) {
		delete(h.ports, index) // Its qdisc stays, since removing one drops packets.
		return nil
	}
	if !isPod && !h.layout.hasTunnel(index) && !h.layout.hasUnderlay(index) {
		_ = h.attacher.Detach(d) // The programs find no pod's packets there.
		h.forget(index)
		return nil
	}
	p := h.ports[index]
	if p == nil {
		p = &port{wanted: !isPod || h.attacher.Attached(d), traffic: podTraffic{since: time.Now()}}
		if attrs.Statistics != nil {
			p.traffic.sent, p.traffic.received = attrs.Statistics.RxPackets, attrs.Statistics.TxPackets
		}
		h.ports[index] = p
	}
	p.Name, p.queued = attrs.Name, d.Queued
	if !p.wanted {
		return nil
	}

	attachedBefore := p.attached
	var err error
	if isPod {
		err = h.attachPod(d, pod)
	} else if err = h.programs.configure(h.layout, h.isQueued); err == nil {
		err = h.attach(d)
	}
	if attachedBefore {
		h.programs.relearn()
	}
	return h.noteOutcome(p, d, err)
}

// noteOutcome returns the error, if another try may end better.
func (h *hooks) noteOutcome(p *port, d tc.Device, err error) error {
	known := p.Obstacle
	p.attached = err == nil
	if p.Obstacle = ""; err != nil {
		p.Obstacle = err.Error()
		_ = h.attacher.Detach(d) // One program without the other does nothing.
	}
	for i, side := range tc.Sides {
		p.chains[i] = tc.Chain(d.Index(), side)
	}
	switch {
	case errors.Is(err, unix.ENODEV):
		return nil
	case errors.Is(err, tc.ErrUnsuitable):
		if p.Obstacle != known {
			h.log.Info("an interface stays on the slow path", "interface", p.Name, "reason", p.Obstacle)
		}
		return nil
	}
	return err
}

// addQdiscs gives devices the qdisc that their programs will need, if any. Adding one
// drops packets, so a change of backend does it before peers move to the device.
func addQdiscs(bpfDir string, indexes []int) error {
	attacher, err := tc.NewAttacher(tc.FastPath, bpfDir)
	if err != nil {
		return err
	}
	defer attacher.Close()
	devices, err := attacher.Read(kernel.LinkChanges{Indexes: indexes})
	for _, d := range devices {
		if attacher.NeedsQdisc(d) {
			err = errors.Join(err, attacher.AddQdisc(d))
		}
	}
	return err
}

func (h *hooks) isQueued(index int) bool { return h.ports[index] != nil && h.ports[index].queued }

func (h *hooks) attach(d tc.Device) error {
	if err := h.attacher.Attach(d, tc.Egress, h.programs.TwillEgress); err != nil {
		return err
	}
	return h.attacher.Attach(d, tc.Ingress, h.programs.TwillIngress)
}

func (h *hooks) attachPod(d tc.Device, endpoint model.Endpoint) error {
	// Delivering straight to the pod would skip its bandwidth limit and others' filters.
	// And until Linux 6.15 it would hand the pod the node's conntrack entry, which a
	// packet has if it has come through a bridge.
	pod := bpfPod{Mac: endpoint.MAC, Direct: !d.Queued && !h.layout.bridgedUnderlay && !h.attacher.Shared(d, tc.Egress)}
	if err := h.programs.Pods.Put(uint32(d.Index()), pod); err != nil {
		return fmt.Errorf("adding it to the table of pods: %w", err)
	}
	return h.attach(d)
}

// interfaces lists those that should have the programs.
func (h *hooks) interfaces() (list []Interface) {
	for _, p := range h.ports {
		if p.wanted {
			list = append(list, p.Interface)
		}
	}
	slices.SortFunc(list, func(a, b Interface) int { return cmp.Compare(a.Name, b.Name) })
	return list
}
