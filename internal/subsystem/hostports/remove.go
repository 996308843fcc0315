package hostports

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"twill/internal/cnistate"
	"twill/internal/cnistate/installed"
	"twill/internal/linux/kernel"
	"twill/internal/linux/sysctl"
	"twill/internal/podrules"
	"twill/internal/subsystem"
)

// Remove ends the host ports and ipMasq of the pods that twill attached.
func (*hostPorts) Remove(_ context.Context, r *subsystem.Removal) error {
	switch {
	case r.KeepPlugin:
		return nil
	case r.ToFlannel:
		return handBack(r)
	}
	return removeRules(r)
}

func removeRules(r *subsystem.Removal) error {
	if !r.DryRun {
		if err := podrules.CloseLoopback(sysctl.Dir(r.SysctlDir)); err != nil {
			return fmt.Errorf("turn off route_localnet: %w", err)
		}
	}
	r.Tables(podrules.Tables[:]...)
	r.Files(cnistate.RuleDir)
	return nil
}

// handBack removes as much of the plugin as no pod needs. Ending a live pod's host
// ports would cut it off, so they stay, with the plugin that Flannel's DEL calls
// to remove them.
func handBack(r *subsystem.Removal) error {
	kept := slices.DeleteFunc(installed.Plugins(r.CNIBinDir), func(name string) bool { return name == cnistate.PluginOwnBridge })
	if len(kept) > 0 {
		r.Keep(fmt.Sprintf("kept twill's %s in %s, since the node has no other", strings.Join(kept, ", "), r.CNIBinDir))
	}
	pods, err := podsWithRules()
	if len(pods) > 0 {
		r.Keep(fmt.Sprintf("kept the host ports or ipMasq that twill set up for %s, in its table twill_cni; they end with those pods", strings.Join(pods, ", ")))
	}
	limited, linkErr := hasLimitedPods()
	if limited {
		r.Keep("kept " + cnistate.PluginOwnBridge + ", with which Flannel's plugin deletes the bandwidth limits that twill set up")
	}
	if err := errors.Join(err, linkErr); err != nil || len(pods) > 0 || limited || slices.ContainsFunc(kept, keepsState) {
		return err
	}
	if !r.DryRun {
		if err := cnistate.HandBackDelegates(cnistate.DelegateDir); err != nil {
			return err
		}
	}
	r.Files(filepath.Join(r.CNIBinDir, cnistate.PluginOwnBridge), cnistate.AttachmentDir, cnistate.ClaimDir)
	return removeRules(r)
}

func hasLimitedPods() (bool, error) {
	links, err := kernel.Dump(netlink.LinkList)
	return slices.ContainsFunc(links, func(link netlink.Link) bool {
		_, ours := cnistate.ParseIFBAlias(link.Attrs().Alias)
		return ours
	}), err
}

// keepsState reports whether one of twill's plugins relies on the shared tables and records.
func keepsState(name string) bool {
	return slices.Contains([]string{cnistate.PluginFlannel, cnistate.PluginBridge, cnistate.PluginHostLocal, cnistate.PluginPortmap}, name)
}

// podsWithRules names the live pods that have rules in the plugin's tables.
func podsWithRules() (pods []string, err error) {
	entries, err := podrules.Live()
	for _, entry := range entries {
		if entry.Kind != cnistate.LoopbackRules {
			pods = append(pods, podName(entry))
		}
	}
	slices.Sort(pods)
	return slices.Compact(pods), err
}

func podName(entry cnistate.RuleEntry) string {
	if record, _, _ := cnistate.LoadAttachment(entry.ID); record.Pod.Name != "" { // The name is only a courtesy.
		return record.Pod.Namespace + "/" + record.Pod.Name
	}
	if entry.Container == "" {
		return "the pods with host ports"
	}
	return fmt.Sprintf("container %.12s", entry.Container)
}
