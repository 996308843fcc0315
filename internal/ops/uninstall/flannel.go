package uninstall

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/avast/retry-go/v4"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cni/bridge"
	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/portmap"
	"twill/internal/cni/rules"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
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
	links, err := sandbox.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("listing links: %w", err)
	}
	for _, link := range links {
		if link.Attrs().Alias == kernel.OwnerAlias {
			do("twill's mark on the device "+link.Attrs().Name, func() error { return netlink.LinkSetAlias(link, "") })
		}
	}
	routes, err := sandbox.Dump(func() ([]netlink.Route, error) {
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

// handBackPlugin removes as much of the plugin as no pod needs. Ending a live
// pod's host ports would cut it off, so they stay, with the plugin that
// Flannel's DEL calls to remove them.
func (u *uninstaller) handBackPlugin(context.Context) ([]string, error) {
	standIns := slices.DeleteFunc(u.pluginNames(), func(name string) bool { return name == bridge.OwnName })
	if len(standIns) > 0 {
		u.note("kept twill's %s in %s, since the node has no other", strings.Join(standIns, ", "), u.CNIBinDir)
	}
	pods, err := u.podsWithRules()
	if err != nil {
		return nil, err
	}
	if len(pods) > 0 {
		u.note("kept the host ports or ipMasq that twill set up for %s, in its table twill_cni; they end with those pods", strings.Join(pods, ", "))
	}
	if len(pods) > 0 || slices.ContainsFunc(standIns, keepsState) {
		return nil, nil
	}
	found, err := u.tables(rules.Tables[:]...)
	if err == nil && !u.DryRun {
		err = errors.Join(u.removeRules(), flannel.HandBack(flannel.DefaultDataDir))
	}
	if err != nil {
		return found, err
	}
	files, err := u.removePaths(filepath.Join(u.CNIBinDir, bridge.OwnName), cnistate.AttachmentDir)
	return append(found, files...), err
}

// keepsState reports whether one of twill's plugins relies on the shared tables and records.
func keepsState(name string) bool {
	return slices.Contains([]string{flannel.Name, bridge.Name, hostlocal.Name, portmap.Name}, name)
}

// podsWithRules names the live pods that have rules in the plugin's tables.
func (u *uninstaller) podsWithRules() (pods []string, err error) {
	entries, err := rules.List()
	for _, entry := range entries {
		if entry.Kind != rules.Bridge && entry.Kind != rules.HostPorts {
			continue
		}
		if _, gone := netlink.LinkByName(entry.HostLink); gone != nil && entry.HostLink != "" {
			continue
		}
		name := fmt.Sprintf("container %.12s", entry.Container)
		if record, _, _ := cnistate.LoadAttachment(entry.ID); record.Pod.Name != "" { // The name is only a courtesy.
			name = record.Pod.Namespace + "/" + record.Pod.Name
		}
		pods = append(pods, name)
	}
	slices.Sort(pods)
	return slices.Compact(pods), err
}

func (u *uninstaller) note(format string, args ...any) { fmt.Fprintf(u.Notes, format+"\n", args...) }
