package agent

import (
	"fmt"
	"net/netip"
	"slices"

	"twill/backend"
	"twill/internal/cni/bridge"
	"twill/internal/cni/sandbox"
	"twill/internal/journal"
	"twill/internal/kernel"
	"twill/subnet"
)

// podBridge moves the plugin's bridge along when the node's subnet or MTU
// changes. The plugin would do so for the next pod, but until then the old
// subnet's route would hide the node that has it now. It never makes the bridge.
type podBridge struct {
	journal *journal.Journal
	// host and mtu are as they were when the bridge was last found or put right.
	host *kernel.Host
	mtu  int
}

func (b *podBridge) follow(pass *backend.Pass) error {
	if pass.Replanned {
		b.host = nil
	}
	if pass.Host == b.host {
		return nil
	}
	if found, exists := pass.Host.Interface(bridge.DefaultName); exists {
		if err := b.move(pass, found); err != nil {
			return err
		}
	}
	b.host, b.mtu = pass.Host, pass.Plan.MTU
	return nil
}

func (b *podBridge) move(pass *backend.Pass, found kernel.Interface) error {
	var stale [2][]netip.Prefix
	servesPods := false
	for _, address := range found.Addresses {
		inNetwork := slices.ContainsFunc(pass.Node.Networks, func(network netip.Prefix) bool { return subnet.Covers(network, address) })
		if !inNetwork || address != subnet.Gateway(address.Masked()) {
			continue // Not a pods' gateway, so not ours to change.
		}
		servesPods = true
		if family := subnet.FamilyOf(address.Addr()); pass.Node.Subnets[family].IsValid() && !pass.Node.Subnets[family].Overlaps(address) {
			stale[family] = append(stale[family], address)
		}
	}
	// Any other MTU than the last is one that the conflist asks for.
	resize := servesPods && found.MTU == b.mtu && b.mtu != pass.Plan.MTU
	if !resize && len(stale[subnet.IPv4])+len(stale[subnet.IPv6]) == 0 {
		return nil
	}

	node, err := sandbox.Node()
	if err != nil {
		return err
	}
	defer node.Close()
	if resize {
		if err := node.LinkSetMTU(found.Link, pass.Plan.MTU); err != nil {
			return fmt.Errorf("set the MTU of %s to %d: %w", found.Name, pass.Plan.MTU, err)
		}
	}
	for family, old := range stale {
		if len(old) == 0 {
			continue
		}
		name := fmt.Sprintf("%s dev %s", old[0], found.Name)
		if !b.journal.MayRepair("address", name) {
			return journal.ErrBackingOff
		}
		if err := bridge.Readdress(node, found.Link, old, subnet.Gateway(pass.Node.Subnets[family])); err != nil {
			return err
		}
		b.journal.Repaired("address", name, "in a subnet that this node no longer has; restart the pods there")
	}
	return nil
}
