package bandwidth

import (
	"errors"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cni"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
)

// findIFB returns an attachment's device, or nil. The reference plugin's has no alias.
func findIFB(node *netlink.Handle, id cnistate.ID) (netlink.Link, error) {
	for _, name := range id.IFBNames() {
		device, err := kernel.FindLink(node, name)
		if err != nil {
			return nil, err
		}
		if device != nil && (device.Attrs().Alias == "" || device.Attrs().Alias == id.IFBAlias()) {
			return device, nil
		}
	}
	return nil, nil
}

func createIFB(node *netlink.Handle, id cnistate.ID, mtu int) (device netlink.Link, err error) {
	for _, name := range id.IFBNames() {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = name, mtu
		if err = node.LinkAdd(&netlink.Ifb{LinkAttrs: attrs}); errors.Is(err, unix.EEXIST) {
			continue
		} else if err != nil {
			return nil, err
		}
		if device, err = node.LinkByName(name); err != nil {
			return nil, err
		}
		return device, node.LinkSetAlias(device, id.IFBAlias())
	}
	return nil, err
}

// Remove deletes what Apply made for an attachment, apart from its veth's queues.
func Remove(id cnistate.ID) error {
	node, err := kernel.Netlink()
	if err != nil {
		return err
	}
	defer node.Close()
	device, err := findIFB(node, id)
	if device == nil {
		return err
	}
	return kernel.DeleteLink(node, device)
}

// RemoveRequested is Remove for a call that has the bandwidth capability. For any other it costs nothing.
func RemoveRequested(call *cni.Call) error {
	if l, _ := Requested(call); l.EgressRate == 0 { // That ADD would refuse them is no matter.
		return nil
	}
	return Remove(call.ID)
}

func removeStale(call *cni.Call) error {
	links, err := kernel.Dump(netlink.LinkList)
	for _, link := range links {
		if id, ours := cnistate.ParseIFBAlias(link.Attrs().Alias); ours && call.Stale(id) {
			err = errors.Join(err, kernel.DeleteLink(new(netlink.Handle), link))
		}
	}
	return err
}
