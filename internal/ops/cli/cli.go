// Package cli holds what twill's two command-line programs share: how they
// print an answer, and how they explain a mistake in the command line.
package cli

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/suggest"
)

// Prepare makes a tree of commands explain mistakes, and leave the printing of errors to main.
func Prepare(root *cobra.Command) {
	root.InitDefaultHelpFlag()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(ExplainFlagError)
	explainArguments(root)
}

func explainArguments(command *cobra.Command) {
	check := command.Args
	switch {
	case command.HasSubCommands() && !command.Runnable():
		// Without these, a mistyped subcommand would exit with 0, as an allowed connection does.
		command.Args, command.RunE = RefuseUnknownCommand, func(command *cobra.Command, _ []string) error { return command.Help() }
	case !command.HasSubCommands() && check != nil:
		command.Args = func(command *cobra.Command, args []string) error {
			if check(command, args) != nil {
				return fmt.Errorf("wrong number of arguments (%d); usage: %s", len(args), command.UseLine())
			}
			return nil
		}
	}
	for _, child := range command.Commands() {
		explainArguments(child)
	}
}

// RefuseUnknownCommand checks the arguments of a command that takes only subcommands.
func RefuseUnknownCommand(command *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	var names []string
	for _, child := range command.Commands() {
		names = append(names, child.Name())
	}
	path := command.CommandPath()
	return fmt.Errorf("unknown command %q%s; `%s --help` lists them all", args[0], suggest.Hint(args[0], "`"+path+" %s`", names), path)
}

// ExplainFlagError adds the remedy to an error in a flag.
func ExplainFlagError(command *cobra.Command, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return ExplainValue(err)
	}
	var names []string
	command.Flags().VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			names = append(names, flag.Name)
		}
	})
	return fmt.Errorf("%w%s; `%s --help` lists them all", err, suggest.Hint(unknown.GetSpecifiedName(), "--%s", names), command.CommandPath())
}

// ExplainValue rewords an error in a flag's value.
func ExplainValue(err error) error {
	invalid, ok := errors.AsType[*pflag.InvalidValueError](err)
	if !ok {
		return err
	}
	remedy := invalid.Unwrap().Error()
	switch invalid.GetFlag().Value.Type() {
	case "bool":
		remedy = "use true or false"
	case "int":
		remedy = "use a whole number"
	case "uint16":
		remedy = "use a number from 0 to 65535"
	}
	return fmt.Errorf("--%s cannot be %q: %s", invalid.GetFlag().Name, invalid.GetValue(), remedy)
}

// VersionCommand returns `twill version`.
func VersionCommand(version string) *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run: func(command *cobra.Command, _ []string) {
			fmt.Fprintf(command.OutOrStdout(), "twill %s (%s, %s/%s)\n", version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
		},
	}
}
