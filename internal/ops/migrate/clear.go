package migrate

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
)

// BlockClearCommand is the subcommand that runs BlockClear.
const BlockClearCommand = "block-clear-traffic"

// BlockClear puts an unreachable route under each pod network. Flannel deletes its
// WireGuard devices when it stops, and pods' traffic would then take the default
// route unencrypted. It is the route that the agent keeps, so the agent adopts it.
func BlockClear(networks []string) error {
	for _, text := range networks {
		network, err := netip.ParsePrefix(text)
		if err != nil || network.Bits() == 0 {
			return fmt.Errorf("%.60q is not a pod network, such as 10.244.0.0/16", text)
		}
		route := &netlink.Route{Dst: kernel.IPNet(network.Masked()), Type: unix.RTN_UNREACHABLE, Priority: kernel.LastResort, Protocol: kernel.RouteProtocol}
		if err := netlink.RouteReplace(route); err != nil {
			return fmt.Errorf("adding an unreachable route for %s: %w", network, err)
		}
	}
	return nil
}

// blockClear runs BlockClear on a node whose Flannel has WireGuard, just before it stops.
// Flannel's IPsec needs the default route, and leaves policies that refuse such traffic.
func (s *survey) blockClear(ctx context.Context, twill template, node string) error {
	if s.upgrading() || s.config.BackendType != "wireguard" {
		return nil
	}
	pods, err := s.agents(ctx, node)
	if err != nil || len(pods) == 1 && s.hasImage(pods[0]) {
		return err
	}
	args := []string{BlockClearCommand}
	for _, network := range s.config.Networks {
		args = append(args, network.String())
	}
	_, err = s.runOnce(ctx, twill.job(args...), node)
	return err
}
