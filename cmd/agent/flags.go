package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/ops/cli"
	"twill/subnet"
)

const envPrefix = "FLANNELD_"

// doubleDashes rewrites -flag as --flag, since Flannel takes either.
func doubleDashes(flags *pflag.FlagSet, args []string) []string {
	args = slices.Clone(args)
	for i := 0; i < len(args) && strings.HasPrefix(args[i], "-"); i++ {
		name, _, hasValue := strings.Cut(strings.TrimLeft(args[i], "-"), "=")
		flag := flags.Lookup(name)
		if flag != nil || len(name) > 1 {
			args[i] = "--" + strings.TrimLeft(args[i], "-")
		}
		if flag != nil && flag.NoOptDefVal == "" && !hasValue {
			i++ // The next is its value, whatever it looks like.
		}
	}
	return args
}

// readEnvironment sets each flag that was not given from its FLANNELD_ variable.
func readEnvironment(flags *pflag.FlagSet) error {
	var errs []error
	flags.VisitAll(func(flag *pflag.Flag) {
		variable := variableFor(flag.Name)
		// FLANNELD_VERSION usually holds a release's name.
		if value := os.Getenv(variable); value != "" && !flag.Changed && flag.Name != "version" {
			if err := flags.Set(flag.Name, value); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", variable, cli.ExplainValue(err)))
			}
		}
	})
	return errors.Join(errs...)
}

func variableFor(flag string) string {
	return envPrefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// explainArguments refuses a word that is neither a flag nor a command.
func explainArguments(root *cobra.Command, args []string) error {
	if len(args) > 0 {
		if _, err := strconv.ParseBool(args[0]); err == nil {
			return fmt.Errorf("%q stands alone; join it to its flag, as in --ip-masq=%[1]s", args[0])
		}
	}
	return cli.RefuseUnknownCommand(root, args)
}

// addressFlag reads an IP address of one of the families. An empty one is unset.
func addressFlag(target *netip.Addr, families ...subnet.Family) func(string) error {
	return func(text string) error {
		addr, err := netip.ParseAddr(text)
		if addr = addr.Unmap(); text != "" && (err != nil || !slices.Contains(families, subnet.FamilyOf(addr))) {
			if len(families) == 1 {
				return fmt.Errorf("use an %s address", families[0])
			}
			return errors.New("use an IP address")
		}
		*target = addr
		return nil
	}
}

func patternFlag(target *[]*regexp.Regexp) func(string) error {
	return func(text string) error {
		pattern, err := regexp.Compile(text)
		if err != nil {
			return fmt.Errorf("%w; use a regular expression, such as ^eth[0-9]+$", err)
		}
		if text != "" {
			*target = append(*target, pattern)
		}
		return nil
	}
}
