package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/subsystem/fastpath"
)

func fastPathCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "flows",
		Short: "List the flows on this node's fast path",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			report, err := fastpath.ReportEndpoint.Call(command.Context(), struct{}{})
			if err != nil {
				return err
			}
			if asJSON {
				return json.NewEncoder(command.OutOrStdout()).Encode(report)
			}
			return printFlows(command.OutOrStdout(), report)
		},
	}
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return command
}

func printFlows(out io.Writer, report fastpath.Report) error {
	fmt.Fprintln(out, "The fast path is", report.Status)
	for _, limit := range report.Limits {
		fmt.Fprintln(out, "It", limit)
	}
	for _, i := range report.Interfaces {
		if i.Obstacle != "" {
			fmt.Fprintf(out, "%s stays on the slow path: %s\n", i.Name, i.Obstacle)
		}
	}
	if len(report.Flows) == 0 {
		return nil
	}
	links, err := net.Interfaces()
	if err != nil {
		return err
	}
	names := map[int]string{}
	for _, link := range links {
		names[link.Index] = link.Name
	}
	way := func(leg fastpath.Leg) string {
		name, exists := names[leg.Interface]
		if !exists {
			name = "if" + strconv.Itoa(leg.Interface)
		}
		if leg.Peer.IsValid() {
			name += " vxlan " + leg.Peer.String()
		}
		return name
	}

	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nPROTO\tSOURCE\tDESTINATION\tNAT\tIN\tOUT\tPACKETS\tBYTES\tIDLE")
	for _, flow := range report.Flows {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%d\t%d\t%s\n", flow.Protocol, flow.In.Source, flow.In.Destination,
			translation(flow), way(flow.In), way(flow.Out), flow.Packets, flow.Bytes, flow.Idle.Truncate(time.Second))
	}
	return table.Flush()
}

func translation(flow fastpath.Flow) string {
	var changes []string
	if flow.Out.Source != flow.In.Source {
		changes = append(changes, "from "+flow.Out.Source.String())
	}
	if flow.Out.Destination != flow.In.Destination {
		changes = append(changes, "to "+flow.Out.Destination.String())
	}
	if changes == nil {
		return "-"
	}
	return strings.Join(changes, " ")
}
