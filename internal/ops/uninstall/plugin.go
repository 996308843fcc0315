package uninstall

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"

	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/rules"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/ops/install"
)

// plugin is the CNI plugin's share of the node.
type plugin struct {
	*uninstaller
	// binaries are the copies of twill's plugin.
	binaries []string
	// conflists call the flannel plugin. They, the bridge and the address
	// files are twill's only if that plugin is.
	conflists []install.Config
	bridge    netlink.Link
	pods      []netlink.Link
}

// pluginNames returns the names under which twill's plugin is installed.
func (u *uninstaller) pluginNames() (names []string) {
	files, _ := os.ReadDir(u.CNIBinDir) // With no folder there are no plugins.
	for _, file := range files {
		if install.IsPlugin(filepath.Join(u.CNIBinDir, file.Name())) {
			names = append(names, file.Name())
		}
	}
	return names
}

func (u *uninstaller) findPlugin() (*plugin, error) {
	p := &plugin{uninstaller: u}
	for _, name := range u.pluginNames() {
		p.binaries = append(p.binaries, filepath.Join(u.CNIBinDir, name))
	}
	links, err := sandbox.Dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("listing links: %w", err)
	}
	bridge, _ := netlink.LinkByName(kernel.PodBridge) // A node that has had no pod has none.
	for _, link := range links {
		if bridge != nil && link.Attrs().MasterIndex == bridge.Attrs().Index && link.Type() == "veth" {
			p.pods = append(p.pods, link)
		}
	}
	if !install.IsPlugin(filepath.Join(u.CNIBinDir, flannel.Name)) {
		return p, nil
	}
	p.bridge = bridge
	configs, err := install.Configs(u.CNIConfDir)
	for _, config := range configs {
		if config.Flannel {
			p.conflists = append(p.conflists, config)
		}
	}
	return p, err
}

func (p *plugin) refusal() error {
	if len(p.pods) == 0 {
		return nil
	}
	return fmt.Errorf("pods are attached to %s (%d), and would lose their network; drain the node first, or pass --force", kernel.PodBridge, len(p.pods))
}

// removeFiles removes the conflists, with their networks' address files.
func (p *plugin) removeFiles(context.Context) ([]string, error) {
	var paths []string
	for _, config := range p.conflists {
		paths = append(paths, config.Path)
		if filepath.IsLocal(config.Network) && filepath.Base(config.Network) == config.Network && config.Network != "." {
			paths = append(paths, filepath.Join(hostlocal.DefaultDataDir, config.Network))
		}
	}
	if len(paths) > 0 {
		paths = append(paths, flannel.DefaultDataDir)
	}
	return p.removePaths(paths...)
}

// removeRules ends the plugin's tables, and its index of addresses.
func (u *uninstaller) removeRules() error {
	return errors.Join(hostlocal.RemoveIndex(hostlocal.DefaultDataDir), rules.RemoveAll(func(key, value string) error {
		return os.WriteFile(filepath.Join(u.SysctlDir, key), []byte(value), 0o600)
	}))
}

// removeNetwork removes what the plugin made, and last the plugin itself: it
// is the proof that the rest is twill's.
func (p *plugin) removeNetwork(context.Context) ([]string, error) {
	found, err := p.tables(rules.Tables[:]...)
	if err == nil && !p.DryRun {
		err = p.removeRules()
	}
	if p.bridge != nil {
		for _, link := range append(p.pods, p.bridge) {
			if !p.DryRun {
				err = errors.Join(err, sandbox.DeleteLink(new(netlink.Handle), link))
			}
			found = append(found, "device "+link.Attrs().Name)
		}
	}
	if err != nil {
		return found, err
	}
	files, err := p.removePaths(append(p.binaries, cnistate.AttachmentDir)...)
	p.removeIfEmpty(hostlocal.DefaultDataDir)
	return append(found, files...), err
}
