package uninstall

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/avast/retry-go/v4"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	flannelrules "twill/internal/flannel"
	"twill/internal/linux/kernel"
	"twill/internal/subsystem/forward"
	"twill/subnet"
)

// flannelPatience is how long a Flannel that has just started gets to write its rules.
const flannelPatience = 30 * time.Second

// awaitFlannel waits until Flannel's rules do the work of twill's. Its pod can
// be ready before it has written them.
func (u *uninstaller) awaitFlannel(ctx context.Context) error {
	const pause = 200 * time.Millisecond
	err := retry.Do(func() error {
		text, err := os.ReadFile(u.SubnetFile)
		if err != nil {
			return err
		}
		env, err := subnet.ParseEnv(text)
		if err != nil {
			return fmt.Errorf("%s: %w", u.SubnetFile, err)
		}
		opened, err := forward.Opened(u.nftables)
		if err != nil {
			return err
		}
		return flannelrules.HasTakenOver(u.nftables, env, opened)
	}, retry.Context(ctx), retry.Attempts(uint(flannelPatience/pause)), retry.Delay(pause), retry.DelayType(retry.FixedDelay), retry.LastErrorOnly(true))
	if err != nil {
		return fmt.Errorf("%w; check that Flannel runs on this node, or pass --force", err)
	}
	return nil
}

// disownOverlay leaves the devices and the routes to peers in place, without
// twill's marks. It removes the routes that Flannel would never have made.
func (u *uninstaller) disownOverlay(context.Context) (found []string, errs error) {
	do := func(what string, change func() error) {
		if !u.DryRun {
			if err := change(); err != nil {
				errs = errors.Join(errs, fmt.Errorf("removing %s: %w", what, err))
				return
			}
		}
		found = append(found, what)
	}
	links, err := kernel.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("listing links: %w", err)
	}
	for _, link := range links {
		if link.Attrs().Alias == kernel.OwnerAlias {
			do("twill's mark on the device "+link.Attrs().Name, func() error { return netlink.LinkSetAlias(link, "") })
		}
	}
	routes, err := kernel.Dump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Protocol: kernel.RouteProtocol}, netlink.RT_FILTER_PROTOCOL)
	})
	if err != nil {
		return found, errors.Join(errs, fmt.Errorf("listing routes: %w", err))
	}
	for _, route := range routes {
		route.Flags &= unix.RTNH_F_ONLINK // The others are the kernel's to set.
		if route.Type != unix.RTN_UNICAST {
			do(fmt.Sprint("the route that refuses ", route.Dst), func() error { return netlink.RouteDel(&route) })
			continue
		}
		route.Protocol = unix.RTPROT_BOOT
		do(fmt.Sprint("twill's mark on the route to ", route.Dst), func() error { return netlink.RouteReplace(&route) })
	}
	return found, errs
}
