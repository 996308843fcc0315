package tc

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"

	"twill/internal/linux/kernel"
)

// A Side is one of an interface's two hooks.
type Side struct {
	name   string
	tcx    ebpf.AttachType
	parent uint32
}

// The sides, as the node sees them.
var (
	Ingress = Side{"ingress", ebpf.AttachTCXIngress, netlink.HANDLE_MIN_INGRESS}
	Egress  = Side{"egress", ebpf.AttachTCXEgress, netlink.HANDLE_MIN_EGRESS}
	Sides   = [2]Side{Ingress, Egress}
)

// A Device is a link with its traffic control, as it was found.
type Device struct {
	Link netlink.Link
	// Queued says that it has a root qdisc, such as a bandwidth limit.
	Queued bool
	// classifier is its clsact or ingress qdisc, or nil.
	classifier netlink.Qdisc
}

// Index returns the index of its link.
func (d Device) Index() int { return d.Link.Attrs().Index }

func (d Device) hasClsact() bool { return d.classifier != nil && d.classifier.Type() == "clsact" }

// Read returns those of the changed links that exist, by index.
func (a *Attacher) Read(changes kernel.LinkChanges) (map[int]Device, error) {
	links, err := a.readLinks(changes)
	if err != nil {
		return nil, fmt.Errorf("reading the links: %w", err)
	}
	qdiscs, err := kernel.Dump(func() ([]netlink.Qdisc, error) { return a.netlink.QdiscList(nil) })
	if err != nil {
		return nil, fmt.Errorf("reading the qdiscs: %w", err)
	}
	devices := map[int]Device{}
	for _, l := range links {
		devices[l.Attrs().Index] = Device{Link: l}
	}
	for _, qdisc := range qdiscs {
		d, found := devices[qdisc.Attrs().LinkIndex]
		if !found {
			continue
		}
		if qdisc.Attrs().Parent == netlink.HANDLE_CLSACT {
			d.classifier = qdisc
		} else if qdisc.Type() != "noqueue" {
			d.Queued = true
		}
		devices[d.Index()] = d
	}
	return devices, nil
}

func (a *Attacher) readLinks(changes kernel.LinkChanges) ([]netlink.Link, error) {
	if changes.All {
		return kernel.Dump(a.netlink.LinkList)
	}
	var links []netlink.Link
	for _, index := range changes.Indexes {
		l, err := a.netlink.LinkByIndex(index)
		if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
			continue
		}
		if err != nil {
			return nil, err
		}
		links = append(links, l)
	}
	return links, nil
}

// Chain lists the tcx programs on one side of an interface, in the order that
// they run. The kernel sends no event when they change.
func Chain(index int, s Side) []link.AttachedProgram {
	attached, err := link.QueryPrograms(link.QueryOptions{Target: index, Attach: s.tcx})
	if err != nil { // The kernel has no tcx, or the interface is gone.
		return nil
	}
	return attached.Programs
}
