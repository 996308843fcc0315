package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"twill/internal/cnistate"
	"twill/internal/ops/install"
)

type installOptions struct {
	plugin, binDir                  string
	conflist, confDir, conflistName string
	skipPlugin, skipConflist        bool
	elsewhere                       []string
}

func installCommand() *cobra.Command {
	var o installOptions
	command := &cobra.Command{
		Use:   "install",
		Short: "Install the CNI plugin and its conflist on this node",
		Args:  cobra.NoArgs,
		RunE:  func(command *cobra.Command, _ []string) error { return o.run(command) },
	}
	flags := command.Flags()
	flags.StringVar(&o.plugin, "plugin", "", "the plugin's `file` (default: twill-cni, beside this program)")
	flags.StringVar(&o.binDir, "cni-bin-dir", cnistate.DefaultBinDir, "the `folder` for plugins")
	flags.StringVar(&o.conflist, "conflist", "", "the conflist's `file` (default: built in)")
	flags.StringVar(&o.confDir, "cni-conf-dir", cnistate.DefaultConfDir, "the `folder` for the conflist")
	flags.StringVar(&o.conflistName, "conflist-name", cnistate.DefaultConflistName, "the `name` to give the conflist")
	flags.BoolVar(&o.skipPlugin, "skip-plugin", false, "install only the conflist")
	flags.BoolVar(&o.skipConflist, "skip-conflist", false, "install only the plugin")
	flags.StringSliceVar(&o.elsewhere, "plugins-elsewhere", nil, "the `names` of plugins that the conflist calls, and that the runtime finds in another folder")
	command.MarkFlagsMutuallyExclusive("skip-plugin", "skip-conflist")
	return command
}

// run checks the conflist first, so that a bad one changes nothing, and writes
// it last, since it is the runtime's signal to start calling the plugin.
func (o installOptions) run(command *cobra.Command) error {
	if o.skipConflist {
		return o.installPlugins(command)
	}
	conflist, err := o.readConflist()
	if err != nil {
		return err
	}
	for _, warning := range conflist.Warnings {
		command.PrintErrf("twill: warning: %s: %s\n", o.conflist, warning)
	}
	path := filepath.Join(o.confDir, o.conflistName)
	dir := install.BinDir{Path: o.binDir, Installing: !o.skipPlugin, Elsewhere: o.elsewhere, InUse: conflist.IsAt(path)}
	if err := conflist.CheckPlugins(command.Context(), dir); err != nil {
		return fmt.Errorf("%s: %w", cmp.Or(o.conflist, "the built-in conflist"), err)
	}
	if !o.skipPlugin {
		if err := o.installPlugins(command); err != nil {
			return err
		}
	}
	if err := conflist.Install(path); err != nil {
		return err
	}
	_, err = fmt.Fprintln(command.OutOrStdout(), "installed", path)
	return err
}

func (o installOptions) readConflist() (install.Conflist, error) {
	if filepath.Base(o.conflistName) != o.conflistName || filepath.Ext(o.conflistName) != ".conflist" {
		return install.Conflist{}, fmt.Errorf("--conflist-name: runtimes would not read %q; give a file name that ends in .conflist", o.conflistName)
	}
	if o.conflist == "" {
		return install.ParseConflist([]byte(install.DefaultConflist))
	}
	text, err := os.ReadFile(o.conflist)
	if err != nil {
		return install.Conflist{}, fmt.Errorf("--conflist: %w", err)
	}
	conflist, err := install.ParseConflist(text)
	if err != nil {
		return conflist, fmt.Errorf("%s: %w", o.conflist, err)
	}
	return conflist, nil
}

func (o installOptions) installPlugins(command *cobra.Command) error {
	if o.plugin == "" {
		self, err := os.Executable()
		if err != nil {
			return fmt.Errorf("find twill-cni: %w; name it with --plugin", err)
		}
		o.plugin = filepath.Join(filepath.Dir(self), "twill-cni")
	}
	installed, left, err := install.Plugins(o.plugin, o.binDir)
	if err != nil {
		return fmt.Errorf("%w; check --plugin and --cni-bin-dir", err)
	}
	report := fmt.Sprintf("installed in %s: %s\n", o.binDir, strings.Join(installed, ", "))
	if len(left) > 0 {
		report += "left to the plugins already there: " + strings.Join(left, ", ") + "\n"
	}
	_, err = fmt.Fprint(command.OutOrStdout(), report)
	return err
}
