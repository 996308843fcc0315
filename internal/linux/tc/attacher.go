// Package tc attaches eBPF programs to interfaces' traffic control hooks. They
// outlive the agent, and the next agent replaces them in place.
package tc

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

// An Owner is one of twill's users of the hooks. Later releases find their
// predecessor's programs by its name and its priority.
type Owner struct {
	// name is that of its filters, and of its folder of pins.
	name     string
	priority uint16
	// first puts its programs ahead of all others, and not behind them.
	first bool
}

// The owners.
var (
	// FastPath comes last, so that all other programs see every packet. tc puts a
	// filter with no priority ahead of it.
	FastPath = Owner{name: "twill", priority: 0xff00}
	// Policy comes first, so that no other program ends the chain before it.
	Policy = Owner{name: "twill-policy", priority: 1, first: true}

	owners = []Owner{FastPath, Policy}
)

const filterHandle = 116

// An Attacher attaches one owner's programs.
//
// It prefers tcx, because adding a qdisc drops what the interface sends in that
// instant. But tcx runs ahead of any qdisc's filters, and needs a place for pins.
type Attacher struct {
	owner   Owner
	bpfDir  string
	netlink *netlink.Handle
}

// NewAttacher returns an attacher that pins its links under bpfDir.
func NewAttacher(owner Owner, bpfDir string) (*Attacher, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("opening netlink: %w", err)
	}
	return &Attacher{owner, bpfDir, handle}, nil
}

// Close leaves the programs attached.
func (a *Attacher) Close() { a.netlink.Close() }

// ErrUnsuitable marks the error for a device that cannot have programs as it is.
var ErrUnsuitable = errors.New("unsuitable device")

type unsuitable string

func (u unsuitable) Error() string      { return string(u) }
func (unsuitable) Is(target error) bool { return target == ErrUnsuitable }

// Attach gives one side of a device a program, in place of the owner's last.
func (a *Attacher) Attach(d Device, s Side, program *ebpf.Program) error {
	if d.Link.Attrs().EncapType != "ether" {
		return unsuitable("it does not carry Ethernet frames")
	}
	if d.classifier == nil || a.owner.first {
		if err := a.attachLink(d.Index(), s, program); err == nil {
			return a.deleteFilter(d, s)
		} else if !errors.Is(err, ebpf.ErrNotSupported) {
			return fmt.Errorf("attaching to its %s: %w", s.name, err)
		}
	}
	if d.classifier == nil {
		if err := a.AddQdisc(d); err != nil {
			return err
		}
	} else if !d.hasClsact() {
		return unsuitable("it has an ingress qdisc, as a bandwidth limit does, whose filters must see every packet")
	}
	if err := a.unpin(d.Index(), s); err != nil {
		return err
	}
	return a.attachFilter(d, s, program)
}

// AddQdisc gives a device the qdisc that filters need.
func (a *Attacher) AddQdisc(d Device) error {
	clsact := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: d.Index(), Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0)}}
	if err := a.netlink.QdiscAdd(clsact); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("adding a clsact qdisc: %w; it needs the module sch_ingress", err)
	}
	return nil
}

// attachLink returns ebpf.ErrNotSupported without tcx or a BPF file system.
func (a *Attacher) attachLink(index int, s Side, program *ebpf.Program) error {
	if !a.canPin() || os.MkdirAll(a.Pins(), 0o700) != nil {
		return ebpf.ErrNotSupported
	}
	pin := a.pin(a.owner, index, s)
	if old, err := link.LoadPinnedLink(pin, nil); err == nil {
		defer old.Close()
		if a.isInPlace(old, index, s) {
			return old.Update(program)
		}
		// Another program has taken its place, or its interface was deleted and the
		// index reused. A link cannot move.
		if err := errors.Join(old.Detach(), old.Unpin()); err != nil {
			return err
		}
	}
	anchor := link.Tail()
	if a.owner.first {
		anchor = link.Head()
	}
	fresh, err := link.AttachTCX(link.TCXOptions{Interface: index, Program: program, Attach: s.tcx, Anchor: anchor})
	if err != nil {
		return err
	}
	defer fresh.Close()
	return fresh.Pin(pin)
}

func (a *Attacher) isInPlace(l link.Link, index int, s Side) bool {
	info, err := l.Info()
	programs := Chain(index, s)
	if err != nil || len(programs) == 0 {
		return false
	}
	place := len(programs) - 1
	if a.owner.first {
		place = 0
	}
	id, _ := programs[place].LinkID()
	return id == info.ID
}

func (a *Attacher) attachFilter(d Device, s Side, program *ebpf.Program) error {
	info, err := program.Info()
	if err != nil {
		return err
	}
	// Replacing a filter is an event, which would bring the agent back here.
	id, _ := info.ID()
	if own := a.filters(d, s).own; own != nil && own.Id == int(id) {
		return nil
	}
	err = a.netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: d.Index(), Parent: s.parent, Priority: a.owner.priority, Handle: filterHandle, Protocol: unix.ETH_P_ALL,
		},
		Fd: program.FD(), Name: a.owner.name, DirectAction: true,
	})
	if err != nil {
		return fmt.Errorf("adding a filter to its %s: %w; it needs the module cls_bpf", s.name, err)
	}
	return nil
}

// filterSet is what one side of a clsact qdisc has.
type filterSet struct {
	own *netlink.BpfFilter
	// siblings are those of twill's other owners, and foreign all the rest.
	siblings, foreign bool
}

func (a *Attacher) filters(d Device, s Side) (found filterSet) {
	if !d.hasClsact() {
		return found
	}
	filters, err := a.netlink.FilterList(d.Link, s.parent)
	found.foreign = err != nil
	for _, filter := range filters {
		f, isProgram := filter.(*netlink.BpfFilter)
		owns := func(o Owner) bool { return isProgram && f.Name == o.name && f.Priority == o.priority }
		switch {
		case owns(a.owner):
			found.own = f
		case slices.ContainsFunc(owners, owns):
			found.siblings = true
		case !isProgram || f.Handle != 0: // Each priority also has an entry that is no filter.
			found.foreign = true
		}
	}
	return found
}

func (a *Attacher) deleteFilter(d Device, s Side) error {
	if own := a.filters(d, s).own; own != nil {
		return a.netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: own.FilterAttrs, FilterType: own.Type()})
	}
	return nil
}

// Shared reports whether one side of a device has a program or filter that is not twill's.
func (a *Attacher) Shared(d Device, s Side) bool {
	links := len(Chain(d.Index(), s))
	for _, owner := range owners {
		if exists(a.pin(owner, d.Index(), s)) {
			links--
		}
	}
	return links > 0 || a.filters(d, s).foreign
}

// Filtered is Shared for either side. It also counts an ingress qdisc, which twill never adds.
func (a *Attacher) Filtered(d Device) bool {
	return d.classifier != nil && !d.hasClsact() || a.Shared(d, Ingress) || a.Shared(d, Egress)
}

// Attached reports whether any agent has left the owner's program on either side of a device.
func (a *Attacher) Attached(d Device) bool {
	return a.Has(d, Ingress) || a.Has(d, Egress)
}

// Has is Attached for one side.
func (a *Attacher) Has(d Device, s Side) bool {
	return exists(a.pin(a.owner, d.Index(), s)) || a.filters(d, s).own != nil
}

// NeedsQdisc reports whether Attach would add a qdisc to a device.
func (a *Attacher) NeedsQdisc(d Device) bool {
	_, err := link.QueryPrograms(link.QueryOptions{Target: d.Index(), Attach: Ingress.tcx})
	return d.classifier == nil && (err != nil || !a.canPin())
}

func (a *Attacher) canPin() bool {
	var mount unix.Statfs_t
	return unix.Statfs(a.bpfDir, &mount) == nil && uint32(mount.Type) == unix.BPF_FS_MAGIC
}

// Detach takes the owner's programs off a device, and then their qdisc if it is empty.
func (a *Attacher) Detach(d Device) error {
	err := a.Unpin(d.Index())
	had, shared := false, false
	for _, s := range Sides {
		found := a.filters(d, s)
		had, shared = had || found.own != nil, shared || found.siblings || found.foreign
		err = errors.Join(err, a.deleteFilter(d, s))
	}
	if had && !shared {
		err = errors.Join(err, a.netlink.QdiscDel(d.classifier))
	}
	return err
}

// Pins returns the owner's folder of pins.
func (a *Attacher) Pins() string { return filepath.Join(a.bpfDir, a.owner.name) }

func (a *Attacher) pin(owner Owner, index int, s Side) string {
	return filepath.Join(a.bpfDir, owner.name, fmt.Sprintf("%d-%s", index, s.name))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// Pinned lists the indexes that have pins of the owner's.
func (a *Attacher) Pinned() []int {
	var indexes []int
	entries, _ := os.ReadDir(a.Pins()) // There may be no such folder.
	for _, entry := range entries {
		number, _, _ := strings.Cut(entry.Name(), "-")
		if index, err := strconv.Atoi(number); err == nil {
			indexes = append(indexes, index)
		}
	}
	return slices.Compact(indexes)
}

// Unpin detaches the tcx programs of an interface, which may be gone. Only their pins hold them.
func (a *Attacher) Unpin(index int) error {
	return errors.Join(a.unpin(index, Ingress), a.unpin(index, Egress))
}

func (a *Attacher) unpin(index int, s Side) error {
	pin := a.pin(a.owner, index, s)
	if err := os.Remove(pin); err != nil && !errors.Is(err, fs.ErrNotExist) && exists(pin) {
		return err
	}
	return nil
}
