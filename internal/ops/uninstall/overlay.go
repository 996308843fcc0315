package uninstall

import (
	"errors"
	"fmt"
	"log/slog"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/subsystem"
)

// removeOverlay is a pass of the agent's own, toward an empty plan.
func removeOverlay(removal *subsystem.Removal) error {
	k, err := kernel.Open(journal.New(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	defer k.Close()
	k.WantDevices(nil)
	if err := k.Refresh(); err != nil {
		return err
	}
	found := k.Surplus()
	if !removal.DryRun {
		deviceErr := k.SyncDevices(true)
		_, routeErr := k.SyncEntries(true)
		if left := k.Surplus(); len(left) > 0 {
			return errors.Join(fmt.Errorf("the kernel kept %s", left[0]), deviceErr, routeErr)
		}
	}
	for _, thing := range found {
		removal.Removed(thing)
	}
	return nil
}

// disownOverlay leaves the devices and the routes to peers in place, without
// twill's marks. It removes the routes that Flannel would never have made.
func disownOverlay(removal *subsystem.Removal) error {
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return fmt.Errorf("listing links: %w", err)
	}
	for _, link := range links {
		if link.Attrs().Alias == kernel.OwnAlias() {
			removal.Do("twill's mark on the device "+link.Attrs().Name, func() error { return netlink.LinkSetAlias(link, "") })
		}
	}
	routes, err := kernel.Dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Protocol: kernel.OwnProtocol()}, netlink.RT_FILTER_PROTOCOL)
	})
	if err != nil {
		return fmt.Errorf("listing routes: %w", err)
	}
	for _, route := range routes {
		route.Flags &= unix.RTNH_F_ONLINK // The others are the kernel's to set.
		if route.Type != unix.RTN_UNICAST {
			removal.Do(fmt.Sprint("the route that refuses ", route.Dst), func() error { return netlink.RouteDel(&route) })
			continue
		}
		route.Protocol = unix.RTPROT_BOOT
		removal.Do(fmt.Sprint("twill's mark on the route to ", route.Dst), func() error { return netlink.RouteReplace(&route) })
	}
	return nil
}
