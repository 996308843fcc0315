package main

import (
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/spf13/cobra"

	"twill/backend/catalog"
	"twill/internal/cnistate"
	"twill/internal/ops/doctor"
	"twill/subnet"
)

func doctorCommand() *cobra.Command {
	var (
		options = doctor.Options{Subsystems: append(subsystems(), catalog.Subsystems()...)}
		asJSON  bool
	)
	command := &cobra.Command{
		Use:   "doctor [POD-IP DEST [PORT]]",
		Short: "Find what is wrong with this node's network, and say how to cure it",
		Long: `Find what is wrong with this node's network, and say how to cure it.

With no arguments it checks the node, and pings its peers through the overlay.
With a local pod's address and a destination, it follows one packet through the
kernel's tables, and marks the step that is missing. PORT is for policy: 80,
53/udp, or by default icmp. The exit status is 0 only if all is well.`,
		Example: `  twill doctor
  twill doctor 10.244.1.5 10.244.2.7 5432
  kubectl -n kube-flannel exec ds/kube-flannel-ds -- twill doctor`,
		RunE: func(command *cobra.Command, args []string) error {
			if err := readEnvironment(command.Flags()); err != nil {
				return err
			}
			report, err := examine(command, options, args)
			if err == nil {
				err = printAnswer(command.OutOrStdout(), report, asJSON, func(w io.Writer, r doctor.Report) { r.Print(w) })
			}
			if err == nil && !report.Healthy() {
				return errors.New("the doctor found a fault")
			}
			return err
		},
	}
	flags := command.Flags()
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	flags.IntVar(&options.MaxPeers, "peers", 256, "ping at most this `many` peers, picked at random")
	flags.StringVar(&options.SubnetFile, "subnet-file", subnet.DefaultEnvPath, "the agent's subnet `file`")
	flags.StringVar(&options.CNIConfDir, "cni-conf-dir", cnistate.DefaultConfDir, "the runtime's `folder` of CNI configurations")
	flags.StringVar(&options.CNIBinDir, "cni-bin-dir", cnistate.DefaultBinDir, "the runtime's `folder` of CNI plugins")
	return command
}

func examine(command *cobra.Command, options doctor.Options, args []string) (doctor.Report, error) {
	if len(args) == 0 {
		return doctor.Examine(command.Context(), options)
	}
	if len(args) < 2 || len(args) > 3 {
		return nil, errors.New("give a pod's address and a destination, such as `twill doctor 10.244.1.5 10.244.2.7`, or nothing")
	}
	var ends [2]netip.Addr
	for i := range ends {
		addr, err := netip.ParseAddr(args[i])
		if err != nil {
			return nil, fmt.Errorf("%q is not an IP address; `kubectl get pods -o wide` shows pods' addresses", args[i])
		}
		ends[i] = addr.Unmap()
	}
	if subnet.FamilyOf(ends[0]) != subnet.FamilyOf(ends[1]) {
		return nil, fmt.Errorf("%s and %s are of different families; give two of one", ends[0], ends[1])
	}
	return doctor.Trace(command.Context(), options, ends[0], ends[1], append(args, "icmp")[2])
}
