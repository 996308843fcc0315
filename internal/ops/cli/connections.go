package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/connections"
)

// A Source hands visit the reports of one node or of many, one at a time.
type Source func(ctx context.Context, query connections.Query, visit func(connections.Report) error) error

// ConnectionsCommand returns `twill connections`.
func ConnectionsCommand(source Source) *cobra.Command {
	var query connections.Query
	var asJSON bool
	var graph, relay string
	command := &cobra.Command{
		Use:   "connections",
		Short: "List who talks to whom, and what policy denied",
		Long: `List who talks to whom, and what policy denied.

With no flags, it shows the connections that are tracked now, and those
that were denied in the last hour. --for and --watch also gather each new one.`,
		Example: `  twill connections --denied
  twill connections --for 10m --namespace shop --graph shop.svg`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if relay != "" {
				return relayConnections(command, source, relay)
			}
			if namespace, name, found := strings.Cut(query.Pod, "/"); found {
				query.Namespace, query.Pod = namespace, name
			}
			if query.Follow = query.Watch || command.Flags().Changed("for"); query.Watch {
				return watchConnections(command, source, query, asJSON)
			}
			if graph != "" {
				return drawConnections(command, source, query, graph)
			}
			report, err := gatherConnections(command, source, query)
			if report.Nodes == nil {
				return err
			}
			if asJSON {
				return errors.Join(err, Print(command.OutOrStdout(), report, true, nil))
			}
			defer printNotes(command, report.Notes)
			return errors.Join(err, connections.PrintTable(command.OutOrStdout(), report))
		},
	}
	flags := command.Flags()
	flags.BoolVar(&query.Denied, "denied", false, "show only what policy denied, or in audit mode would have")
	flags.BoolVarP(&query.Watch, "watch", "w", false, "print connections as they begin")
	flags.DurationVar(&query.Duration, "for", 0, "gather connections for this long, such as 10m")
	flags.StringVarP(&query.Namespace, "namespace", "n", "", "show only connections with a pod of this namespace")
	flags.BoolP("all-namespaces", "A", false, "show every namespace, which is the default")
	flags.StringVar(&query.Pod, "pod", "", "show only connections with this pod, as NAME or NAMESPACE/NAME")
	flags.Uint16Var(&query.Port, "port", 0, "show only connections to this port, of a pod or a Service")
	BindJSON(flags, &asJSON)
	flags.StringVar(&graph, "graph", "", "draw a map of workloads in this .svg or .html `file`; - prints SVG")
	flags.BoolVar(&query.Selectors, "selectors", false, "with --json, give each pod the labels that select its workload")
	flags.StringVar(&relay, "relay", "", "")
	flags.Lookup("relay").Hidden = true
	command.MarkFlagsMutuallyExclusive("namespace", "all-namespaces")
	command.MarkFlagsMutuallyExclusive("graph", "json")
	command.MarkFlagsMutuallyExclusive("graph", "watch")
	return command
}

// SuggestCommand returns `twill policy suggest`.
func SuggestCommand(source Source) *cobra.Command {
	query := connections.Query{Follow: true, Selectors: true}
	command := &cobra.Command{
		Use:   "suggest NAMESPACE",
		Short: "Watch a namespace, and write NetworkPolicies that allow what it does",
		Long: `Watch a namespace, and write NetworkPolicies that allow what it does.

Use the whole application meanwhile: the policies deny all that was not seen,
except DNS. Ctrl-C ends the watch early, and still writes them.`,
		Example: "  twill policy suggest shop --for 10m > shop.yaml",
		Args:    cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, args []string) error {
			query.Namespace = args[0]
			report, err := gatherConnections(command, source, query)
			if report.Nodes == nil {
				return err
			}
			if err != nil {
				report.Notes = append(report.Notes, err.Error())
			}
			return errors.Join(err, connections.Suggest(command.OutOrStdout(), query.Namespace, report))
		},
	}
	command.Flags().DurationVar(&query.Duration, "for", 5*time.Minute, "how long to watch")
	return command
}

// gatherConnections returns what it has so far if it is interrupted, or fails.
func gatherConnections(command *cobra.Command, source Source, query connections.Query) (connections.Report, error) {
	if query.Follow && query.Duration <= 0 {
		return connections.Report{}, errors.New("--for needs a time above zero, such as 10m")
	}
	tables := map[string]*connections.Table{}
	announce := query.Follow
	err := source(command.Context(), query, func(report connections.Report) error {
		if announce {
			fmt.Fprintf(command.ErrOrStderr(), "Watching for %s. Press Ctrl-C to finish early.\n", query.Duration)
		}
		announce = false
		node := strings.Join(report.Nodes, ",")
		if tables[node] == nil {
			tables[node] = new(connections.Table)
		}
		tables[node].Add(report)
		return nil
	})
	var reports []connections.Report
	for _, node := range slices.Sorted(maps.Keys(tables)) {
		reports = append(reports, tables[node].Report())
	}
	return connections.Merge(reports...), ignoreInterrupt(err)
}

// relayConnections prints each report as JSON, for kubectl-twill, until its input closes.
func relayConnections(command *cobra.Command, source Source, encoded string) error {
	var query connections.Query
	if err := json.Unmarshal([]byte(encoded), &query); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(command.Context())
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, command.InOrStdin())
		cancel()
	}()
	encoder := json.NewEncoder(command.OutOrStdout())
	return ignoreInterrupt(source(ctx, query, func(report connections.Report) error { return encoder.Encode(report) }))
}

func ignoreInterrupt(err error) error {
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

func watchConnections(command *cobra.Command, source Source, query connections.Query, asJSON bool) error {
	write := connections.PrintRow
	if asJSON {
		write = func(w io.Writer, c connections.Connection) error { return json.NewEncoder(w).Encode(c) }
	}
	noted := map[string]bool{}
	return ignoreInterrupt(source(command.Context(), query, func(report connections.Report) error {
		for _, note := range report.Notes {
			if !noted[note] {
				printNotes(command, []string{note})
			}
			noted[note] = true
		}
		for _, c := range connections.Merge(report).Connections {
			if err := write(command.OutOrStdout(), c); err != nil {
				return err
			}
		}
		return nil
	}))
}

func drawConnections(command *cobra.Command, source Source, query connections.Query, path string) error {
	extension := strings.ToLower(filepath.Ext(path))
	if path != "-" && extension != ".svg" && extension != ".html" {
		return fmt.Errorf("--graph needs a file that ends in .svg or .html, or -, and not %q", path)
	}
	out := command.OutOrStdout()
	if path != "-" {
		// A path that can't be written must fail before the wait. An old picture stays until there is a new one.
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		if err := file.Close(); err != nil {
			return err
		}
	}
	report, err := gatherConnections(command, source, query)
	if report.Nodes == nil {
		return err
	}
	printNotes(command, report.Notes)
	if path == "-" {
		return errors.Join(err, connections.WriteGraph(out, report, false))
	}
	var picture bytes.Buffer
	return errors.Join(err, connections.WriteGraph(&picture, report, extension == ".html"), os.WriteFile(path, picture.Bytes(), 0o644))
}

func printNotes(command *cobra.Command, notes []string) {
	for _, note := range notes {
		fmt.Fprintln(command.ErrOrStderr(), "note:", note)
	}
}
