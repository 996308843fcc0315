package podbridge

import (
	"context"
	"fmt"

	"github.com/vishvananda/netlink"

	"twill/internal/cnistate"
	"twill/internal/cnistate/installed"
	"twill/internal/linux/kernel"
	"twill/internal/subsystem"
	"twill/subnet"
)

// bridgeAndPorts returns the bridge and its pods' ports. A node that has had no pod has neither.
func bridgeAndPorts() (bridge netlink.Link, ports []netlink.Link, err error) {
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

// Remove deletes the bridge and its pods' interfaces and queues, unless they are another plugin's.
func (*podBridge) Remove(_ context.Context, r *subsystem.Removal) error {
	if r.ToFlannel || r.KeepPlugin {
		return nil
	}
	bridge, ports, err := bridgeAndPorts()
	if err != nil {
		return err
	}
	if bridge != nil && installed.OwnsNetwork(r.CNIBinDir) {
		for _, link := range append(ports, bridge) {
			r.Do("device "+link.Attrs().Name, func() error { return kernel.DeleteLink(new(netlink.Handle), link) })
		}
	}
	links, err := kernel.Dump(netlink.LinkList)
	for _, link := range links {
		if _, ours := cnistate.ParseIFBAlias(link.Attrs().Alias); ours && installed.OwnsNetwork(r.CNIBinDir) {
			r.Do("device "+link.Attrs().Name, func() error { return kernel.DeleteLink(new(netlink.Handle), link) })
		}
	}
	r.Files(cnistate.AttachmentDir, cnistate.ClaimDir)
	return err
}

// Refuse objects while the node has pods.
func (*podBridge) Refuse(_ context.Context, r *subsystem.Removal) error {
	if r.KeepPlugin && r.SubnetFile != subnet.DefaultEnvPath {
		return nil // The bridge's pods are on the network that the plugin uses by default.
	}
	_, ports, err := bridgeAndPorts()
	if len(ports) > 0 && !r.ToFlannel {
		return fmt.Errorf("pods are attached to %s (%d), and would lose their network; drain the node first, or pass --force", kernel.PodBridge, len(ports))
	}
	return err
}
