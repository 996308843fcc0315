package fastpath

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Later releases find their predecessor's programs by these names and numbers.
const (
	pinFolder  = "twill"
	filterName = "twill"
	// tc puts a filter with no priority ahead of this one.
	filterPriority = 0xff00
	filterHandle   = 116
)

// A side is one of an interface's two hooks.
type side struct {
	name   string
	tcx    ebpf.AttachType
	parent uint32
}

var (
	ingress = side{"ingress", ebpf.AttachTCXIngress, netlink.HANDLE_MIN_INGRESS}
	egress  = side{"egress", ebpf.AttachTCXEgress, netlink.HANDLE_MIN_EGRESS}
	sides   = [2]side{ingress, egress}
)

// A device is a link with its traffic control, as it was found.
type device struct {
	link netlink.Link
	// classifier is its clsact or ingress qdisc, or nil.
	classifier netlink.Qdisc
	// queued says that it has a root qdisc, such as a bandwidth limit.
	queued bool
}

func (d device) hasClsact() bool { return d.classifier != nil && d.classifier.Type() == "clsact" }

// An attacher puts programs last on their hooks, so that all others go on seeing
// what they saw. They outlive the agent, and the next one replaces them in place.
//
// It prefers tcx, because adding a qdisc drops what the interface sends in that
// instant. But tcx runs ahead of any qdisc's filters, and needs a place for pins.
type attacher struct {
	netlink *netlink.Handle
	pins    string
}

func newAttacher(bpfDir string) (attacher, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return attacher{}, fmt.Errorf("opening netlink: %w", err)
	}
	return attacher{handle, filepath.Join(bpfDir, pinFolder)}, nil
}

// read finds the devices with some indexes, or all, by index.
func (a attacher) read(indexes []int, all bool) (map[int]device, error) {
	links, err := a.readLinks(indexes, all)
	if err != nil {
		return nil, fmt.Errorf("reading the links: %w", err)
	}
	qdiscs, err := a.netlink.QdiscList(nil)
	if err != nil {
		return nil, fmt.Errorf("reading the qdiscs: %w", err)
	}
	devices := map[int]device{}
	for _, l := range links {
		devices[l.Attrs().Index] = device{link: l}
	}
	for _, qdisc := range qdiscs {
		d, found := devices[qdisc.Attrs().LinkIndex]
		if !found {
			continue
		}
		if qdisc.Attrs().Parent == netlink.HANDLE_CLSACT {
			d.classifier = qdisc
		} else if qdisc.Type() != "noqueue" {
			d.queued = true
		}
		devices[qdisc.Attrs().LinkIndex] = d
	}
	return devices, nil
}

func (a attacher) readLinks(indexes []int, all bool) ([]netlink.Link, error) {
	if all {
		return a.netlink.LinkList()
	}
	var links []netlink.Link
	for _, index := range indexes {
		if index <= 0 { // The event was about a shared block of filters.
			continue
		}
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

// attach gives a device one program for each of sides.
func (a attacher) attach(d device, programs [2]*ebpf.Program) error {
	index := d.link.Attrs().Index
	switch {
	case d.link.Attrs().EncapType != "ether":
		return errors.New("it does not carry Ethernet frames")
	case d.classifier == nil:
		if err := a.attachLinks(index, programs); !errors.Is(err, ebpf.ErrNotSupported) {
			return err
		}
		clsact := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0)}}
		if err := a.netlink.QdiscAdd(clsact); err != nil {
			return fmt.Errorf("adding a clsact qdisc: %w; it needs the module sch_ingress", err)
		}
	case !d.hasClsact():
		return errors.New("it has an ingress qdisc, as a bandwidth limit does, whose filters must see every packet")
	}
	if err := a.unpin(index); err != nil {
		return err
	}
	return a.attachFilters(d, programs)
}

// attachLinks returns ebpf.ErrNotSupported without tcx or a BPF file system.
func (a attacher) attachLinks(index int, programs [2]*ebpf.Program) error {
	var mount unix.Statfs_t
	if unix.Statfs(filepath.Dir(a.pins), &mount) != nil || uint32(mount.Type) != unix.BPF_FS_MAGIC || os.MkdirAll(a.pins, 0o700) != nil {
		return ebpf.ErrNotSupported
	}
	for i, s := range sides {
		if err := a.attachLink(index, s, programs[i]); err != nil {
			return fmt.Errorf("attaching to its %s: %w", s.name, err)
		}
	}
	return nil
}

func (a attacher) attachLink(index int, s side, program *ebpf.Program) error {
	pin := a.pin(index, s)
	if old, err := link.LoadPinnedLink(pin, nil); err == nil {
		defer old.Close()
		if isLast(old, index, s) {
			return old.Update(program)
		}
		// Another program has come after it, or its interface was deleted and the
		// index reused. A link cannot move, so the slow path bridges the gap.
		if err := errors.Join(old.Detach(), old.Unpin()); err != nil {
			return err
		}
	}
	fresh, err := link.AttachTCX(link.TCXOptions{Interface: index, Program: program, Attach: s.tcx, Anchor: link.Tail()})
	if err != nil {
		return err
	}
	defer fresh.Close()
	return fresh.Pin(pin)
}

// chain lists the tcx programs on one side of an interface, in the order that they run.
func chain(index int, s side) []link.AttachedProgram {
	attached, err := link.QueryPrograms(link.QueryOptions{Target: index, Attach: s.tcx})
	if err != nil { // The kernel has no tcx, or the interface is gone.
		return nil
	}
	return attached.Programs
}

func isLast(l link.Link, index int, s side) bool {
	info, err := l.Info()
	programs := chain(index, s)
	if err != nil || len(programs) == 0 {
		return false
	}
	last, _ := programs[len(programs)-1].LinkID()
	return last == info.ID
}

func (a attacher) attachFilters(d device, programs [2]*ebpf.Program) error {
	for i, s := range sides {
		info, err := programs[i].Info()
		if err != nil {
			return err
		}
		// Replacing a filter is an event, which would bring the agent back here.
		id, _ := info.ID()
		if own, _ := a.filters(d, s); own != nil && own.Id == int(id) {
			continue
		}
		err = a.netlink.FilterReplace(&netlink.BpfFilter{
			FilterAttrs: netlink.FilterAttrs{
				LinkIndex: d.link.Attrs().Index, Parent: s.parent, Priority: filterPriority, Handle: filterHandle, Protocol: unix.ETH_P_ALL,
			},
			Fd: programs[i].FD(), Name: filterName, DirectAction: true,
		})
		if err != nil {
			return fmt.Errorf("adding a filter to its %s: %w; it needs the module cls_bpf", s.name, err)
		}
	}
	return nil
}

// filters returns twill's filter on one side of a clsact qdisc, if it has one
// there, and whether others do, or may.
func (a attacher) filters(d device, s side) (own *netlink.BpfFilter, others bool) {
	if !d.hasClsact() {
		return nil, false
	}
	filters, err := a.netlink.FilterList(d.link, s.parent)
	for _, filter := range filters {
		if f, ok := filter.(*netlink.BpfFilter); ok && f.Name == filterName && f.Priority == filterPriority {
			own = f
		} else if filter.Attrs().Priority != filterPriority {
			others = true
		}
	}
	return own, others || err != nil
}

// sharesEgress reports whether another program watches what a device sends.
func (a attacher) sharesEgress(d device) bool {
	if _, others := a.filters(d, egress); others {
		return true
	}
	index, own := d.link.Attrs().Index, 0
	if a.isPinned(index, egress) {
		own = 1
	}
	return len(chain(index, egress)) > own
}

// attached reports whether any agent has left programs on a device.
func (a attacher) attached(d device) bool {
	own, _ := a.filters(d, ingress)
	return own != nil || a.isPinned(d.link.Attrs().Index, ingress)
}

// detach takes the programs off a device, and then their qdisc if it is empty.
func (a attacher) detach(d device) error {
	err := a.unpin(d.link.Attrs().Index)
	had, shared := false, false
	for _, s := range sides {
		own, others := a.filters(d, s)
		if shared = shared || others; own != nil {
			had = true
			err = errors.Join(err, a.netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: own.FilterAttrs, FilterType: own.Type()}))
		}
	}
	if had && !shared {
		err = errors.Join(err, a.netlink.QdiscDel(d.classifier))
	}
	return err
}

func (a attacher) pin(index int, s side) string {
	return filepath.Join(a.pins, fmt.Sprintf("%d-%s", index, s.name))
}

func (a attacher) isPinned(index int, s side) bool {
	_, err := os.Stat(a.pin(index, s))
	return err == nil
}

// pinned lists the indexes that have pins.
func (a attacher) pinned() []int {
	var indexes []int
	entries, _ := os.ReadDir(a.pins) // There may be no such folder.
	for _, entry := range entries {
		number, _, _ := strings.Cut(entry.Name(), "-")
		if index, err := strconv.Atoi(number); err == nil {
			indexes = append(indexes, index)
		}
	}
	return slices.Compact(indexes)
}

// unpin detaches a device's tcx programs, which only their pins hold.
func (a attacher) unpin(index int) error {
	for _, s := range sides {
		if err := os.Remove(a.pin(index, s)); err != nil && !errors.Is(err, fs.ErrNotExist) && a.isPinned(index, s) {
			return err
		}
	}
	return nil
}
