package kernel

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/instance"
	"twill/internal/journal"
)

// OwnerAlias marks the devices that twill made or adopted.
const OwnerAlias = "twill"

// OwnAlias is this agent's OwnerAlias, among several on one host.
func OwnAlias() string { return instance.Name(OwnerAlias) }

// CheckOwners fails if one of the devices is that of another agent on the host.
func (h *Host) CheckOwners(devices []Device) error {
	for _, device := range devices {
		existing, exists := h.Interface(device.Name)
		if !exists {
			continue
		}
		if alias := existing.Link.Attrs().Alias; alias != OwnAlias() && (alias == OwnerAlias || strings.HasPrefix(alias, OwnerAlias+"-")) {
			return fmt.Errorf("the device %s belongs to another twill agent on this host; give each network its own VNI, or another backend", device.Name)
		}
	}
	return nil
}

// A Device is a planned link. It is kept up, with these settings. A link that
// already has its name is adopted if its Kind fits, and replaced otherwise.
type Device struct {
	Name string
	Kind Kind
	MTU  int
	// MAC is zero where the kernel may choose.
	MAC MAC
	// Addresses are all that it has in the pods' ranges.
	Addresses []netip.Prefix
}

// Kind is a type of device, with the settings that only its creation can set.
// Each backend brings its own.
type Kind interface {
	// Template describes the device to netlink.
	Template(attrs netlink.LinkAttrs) netlink.Link
	// Mismatch says how an existing link differs, or returns "" if it fits.
	Mismatch(existing netlink.Link) string
}

type devices struct {
	want    []Device
	planned bool
	// settled holds each device's plan as it last was in place, to tell a
	// repair from a change of plan.
	settled map[string]Device
	// checked is the reading in which all was last found right.
	checked *Host
	pruned  bool
}

func (d *devices) plans(name string) bool {
	return slices.ContainsFunc(d.want, func(device Device) bool { return device.Name == name })
}

func (d *devices) surplus(link Interface) bool {
	return link.Link.Attrs().Alias == OwnAlias() && !d.plans(link.Name)
}

// WantDevices replaces the planned devices. Its first call begins the plan:
// until then, no entry counts as surplus.
func (k *Kernel) WantDevices(devices []Device) {
	if !k.devices.planned || !reflect.DeepEqual(devices, k.devices.want) {
		k.devices.want, k.devices.planned, k.devices.checked = devices, true, nil
		k.stale |= staleAll &^ staleLinks // Which entries are twill's depends on the devices.
	}
}

// SyncDevices makes the planned devices so and, with prune, removes twill's others.
func (k *Kernel) SyncDevices(prune bool) error {
	d := &k.devices
	if d.checked == k.host && (d.pruned || !prune) {
		return nil
	}
	var errs []error
	repairing := false
	for _, link := range k.host.Interfaces {
		if prune && d.surplus(link) {
			k.stale = staleAll
			delete(d.settled, link.Name)
			if err := ignoreGone(k.netlink.LinkDel(link.Link)); err != nil {
				errs = append(errs, fmt.Errorf("removing the device %s: %w", link.Name, err))
			}
		}
	}
	for _, device := range d.want {
		repaired, err := k.syncDevice(device)
		repairing = repairing || repaired
		errs = append(errs, err)
	}
	// Entries that a change of plan took along are nobody's fault.
	err := errors.Join(append(errs, k.read(repairing))...)
	if err == nil {
		d.checked, d.pruned = k.host, prune
	}
	return err
}

func (k *Kernel) syncDevice(device Device) (repaired bool, err error) {
	existing, exists := k.host.Interface(device.Name)
	settled, wasSettled := k.devices.settled[device.Name]
	existing.Addresses = slices.DeleteFunc(slices.Clone(existing.Addresses), func(p netip.Prefix) bool {
		return !k.podRanges.Contains(p.Addr()) && !slices.Contains(settled.Addresses, p) && !slices.Contains(device.Addresses, p)
	})
	fault := device.fault(existing)
	if fault == "" {
		k.devices.settled[device.Name] = device
		return false, nil
	}
	repair := wasSettled && (!exists || reflect.DeepEqual(settled, device))
	if repair && !k.journal.MayRepair("device", device.Name) {
		return false, journal.ErrBackingOff
	}
	if !exists || device.Kind.Mismatch(existing.Link) != "" {
		existing, err = k.create(device, existing)
	}
	if err == nil {
		k.stale = staleAll
		err = k.adjust(device, existing)
	}
	if err != nil {
		return false, fmt.Errorf("setting up the device %s: %w", device.Name, err)
	}
	k.devices.settled[device.Name] = device
	if repair {
		k.journal.Repaired("device", device.Name, fault)
	}
	return repair, nil
}

// fault says what is first found wrong with a link, or "" if nothing is.
func (d Device) fault(existing Interface) string {
	if existing.Link == nil {
		return "missing"
	}
	if mismatch := d.Kind.Mismatch(existing.Link); mismatch != "" {
		return mismatch
	}
	state := stateOf(existing.Link)
	switch {
	case !state.up:
		return "down"
	case state.mtu != d.MTU:
		return fmt.Sprintf("MTU changed to %d", state.mtu)
	case d.MAC != MAC{} && state.mac != d.MAC:
		return fmt.Sprintf("MAC changed to %s", state.mac)
	case len(without(d.Addresses, existing.Addresses))+len(without(existing.Addresses, d.Addresses)) > 0:
		return fmt.Sprintf("addresses changed to %s", existing.Addresses)
	case state.alias != OwnAlias():
		return "alias changed"
	}
	return ""
}

func without(all, some []netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(all), func(p netip.Prefix) bool { return slices.Contains(some, p) })
}

// create makes a device, in place of an unfit one if there is any.
func (k *Kernel) create(device Device, unfit Interface) (Interface, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = device.Name, device.MTU
	if device.MAC != (MAC{}) {
		// udev leaves alone a MAC that was set at creation.
		attrs.HardwareAddr = device.MAC[:]
	}
	if unfit.Link != nil {
		k.stale = staleAll
		if err := ignoreGone(k.netlink.LinkDel(unfit.Link)); err != nil {
			return Interface{}, err
		}
	}
	link := device.Kind.Template(attrs)
	switch err := k.netlink.LinkAdd(link); {
	case errors.Is(err, unix.EOPNOTSUPP):
		return Interface{}, fmt.Errorf("the kernel has no %s driver; load its module with modprobe, or choose another backend", link.Type())
	case errors.Is(err, unix.EPERM):
		return Interface{}, fmt.Errorf("%w; run twill as root, with CAP_NET_ADMIN", err)
	case errors.Is(err, unix.EEXIST):
		return Interface{}, fmt.Errorf("another %s device has the same settings; find it with `ip -d link`, and remove it", link.Type())
	case err != nil:
		return Interface{}, err
	}
	return Interface{Link: link}, nil
}

// adjust changes in place what differs, new addresses before old ones go.
func (k *Kernel) adjust(device Device, existing Interface) error {
	link, state := existing.Link, stateOf(existing.Link)
	var errs []error
	if state.alias != OwnAlias() {
		errs = append(errs, k.netlink.LinkSetAlias(link, OwnAlias()))
	}
	if state.mtu != device.MTU {
		errs = append(errs, k.netlink.LinkSetMTU(link, device.MTU))
	}
	if device.MAC != (MAC{}) && state.mac != device.MAC {
		errs = append(errs, k.netlink.LinkSetHardwareAddr(link, device.MAC[:]))
	}
	errs = append(errs, k.netlink.LinkSetUp(link))
	for _, address := range without(device.Addresses, existing.Addresses) {
		errs = append(errs, k.netlink.AddrReplace(link, &netlink.Addr{IPNet: IPNet(address), Flags: unix.IFA_F_NODAD}))
	}
	for _, address := range without(existing.Addresses, device.Addresses) {
		errs = append(errs, ignoreGone(k.netlink.AddrDel(link, &netlink.Addr{IPNet: IPNet(address)})))
	}
	return errors.Join(errs...)
}
