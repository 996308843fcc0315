package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"twill/internal/atomicfile"
	"twill/internal/ops/dockeropts"
	"twill/subnet"
)

func dockerOptsCommand() *cobra.Command {
	var format dockeropts.Format
	var source, target string
	command := &cobra.Command{
		Use:   "docker-opts",
		Short: "Write the Docker daemon's options for this host's subnet",
		Long: `Write the Docker daemon's options for this host's subnet, as a file for
systemd's EnvironmentFile or a shell. The flags are those of mk-docker-opts.sh.`,
		Example: "  twill docker-opts -k DOCKER_NETWORK_OPTIONS -d /run/flannel/docker",
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			text, err := os.ReadFile(source)
			if err != nil {
				return fmt.Errorf("%w; wait until the agent is ready, or point -f at its --subnet-file", err)
			}
			env, err := subnet.ParseEnv(text)
			if err != nil {
				return fmt.Errorf("%s: %w", source, err)
			}
			if text, err = format.Render(env, os.Environ()); err != nil {
				return err
			}
			if target == "-" {
				_, err = command.OutOrStdout().Write(text)
				return err
			}
			// Renaming would replace /dev/stdout or a link, where the script writes through it.
			if info, err := os.Lstat(target); err == nil && !info.Mode().IsRegular() {
				return os.WriteFile(target, text, 0o644)
			}
			if err := atomicfile.Write(target, text, 0o644); err != nil {
				return fmt.Errorf("%w; point -d into a folder that is writable", err)
			}
			return nil
		},
	}
	flags := command.Flags()
	flags.StringVarP(&source, "subnet-file", "f", subnet.DefaultEnvPath, "the agent's subnet `file`")
	flags.StringVarP(&target, "output", "d", "/run/docker_opts.env", "`file` to write, or - for standard output")
	flags.BoolVarP(&format.Individual, "individual", "i", false, "write one variable for each option, such as DOCKER_OPT_MTU")
	flags.BoolVarP(&format.Combined, "combined", "c", false, "write one variable with all options; with neither -i nor -c, both are written")
	flags.StringVarP(&format.Key, "key", "k", "DOCKER_OPTS", "`name` of that variable")
	flags.BoolVarP(&format.NoMasquerade, "no-ip-masq", "m", false, "leave out --ip-masq")
	return command
}
