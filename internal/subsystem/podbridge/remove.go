package podbridge

import (
	"context"
	"fmt"

	"github.com/vishvananda/netlink"

	"twill/internal/cnistate"
	"twill/internal/cnistate/installed"
	"twill/internal/linux/kernel"
	"twill/internal/subsystem"
)

// Links returns the bridge and its pods' ports. A node that has had no pod has neither.
func Links() (bridge netlink.Link, ports []netlink.Link, err error) {
	if bridge, err = kernel.FindLink(new(netlink.Handle), kernel.PodBridge); bridge == nil {
		return nil, nil, err
	}
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return nil, nil, fmt.Errorf("listing links: %w", err)
	}
	for _, link := range links {
		if link.Attrs().MasterIndex == bridge.Attrs().Index && link.Type() == "veth" {
			ports = append(ports, link)
		}
	}
	return bridge, ports, nil
}

// Remove deletes the bridge and its pods' interfaces, unless they are another plugin's.
func (*podBridge) Remove(_ context.Context, r *subsystem.Removal) error {
	if r.ToFlannel {
		return nil
	}
	bridge, ports, err := Links()
	if err != nil {
		return err
	}
	if bridge != nil && installed.OwnsNetwork(r.CNIBinDir) {
		for _, link := range append(ports, bridge) {
			r.Do("device "+link.Attrs().Name, func() error { return kernel.DeleteLink(new(netlink.Handle), link) })
		}
	}
	r.Files(cnistate.AttachmentDir, cnistate.ClaimDir)
	return nil
}
