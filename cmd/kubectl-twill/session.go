package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/connections"
	"twill/internal/lookup"
	"twill/internal/ops/cli"
	"twill/internal/ops/cluster"
	"twill/internal/ops/kubeconfig"
)

// How long one node gets to answer, unless --timeout says otherwise.
const quickTimeout, slowTimeout = 10 * time.Second, 30 * time.Second

// A session is the flags that every command has, and the cluster that they lead to.
type session struct {
	kube                 kubeconfig.Flags
	node, agentNamespace string
	timeout              time.Duration
	asJSON               bool

	client *cluster.Client
	nodes  []cluster.Node
}

func (s *session) bind(flags *pflag.FlagSet) {
	flags.StringVar(&s.node, "node", "", "ask only the node with this `name`")
	flags.Bool("cluster", true, "ask every node, which is the default here")
	flags.StringVar(&s.agentNamespace, "agent-namespace", "", "the `namespace` of twill's pods (default: kube-flannel or kube-system)")
	flags.DurationVar(&s.timeout, "timeout", 0, "how long to wait for one node (default 10s, and 30s for doctor and connections)")
	cli.BindJSON(flags, &s.asJSON)
	s.kube.Bind(flags, "the namespace of the pods and Services that are named or listed")
}

// connect finds the nodes, or only the one that is named.
func (s *session) connect(ctx context.Context, only string) error {
	config, err := s.kube.Config()
	if err != nil {
		return err
	}
	if s.client, err = cluster.New(config); err != nil {
		return err
	}
	s.nodes, err = s.client.Nodes(ctx, s.agentNamespace, only)
	return err
}

// resolve looks up SOURCE DEST [PORT], which may be on any node.
func (s *session) resolve(ctx context.Context, args []string) (lookup.Plan, error) {
	if err := s.connect(ctx, ""); err != nil {
		return lookup.Plan{}, err
	}
	return s.client.Resolve(ctx, s.nodes, cli.Query(args, s.kube.DefaultNamespace()))
}

func (s *session) query(timeout time.Duration, args ...string) cluster.Query {
	return cluster.Query{Args: args, Pace: s.pace(timeout)}
}

// pace shows progress on a terminal.
func (s *session) pace(timeout time.Duration) cluster.Pace {
	pace := cluster.Pace{Timeout: cmp.Or(s.timeout, timeout)}
	if terminal, err := os.Stderr.Stat(); err == nil && terminal.Mode()&os.ModeCharDevice != 0 {
		pace.Progress = func(done, all int) {
			line := fmt.Sprintf("%d of %d nodes", done, all)
			if done == all {
				line = fmt.Sprintf("%*s", len(line), "")
			}
			fmt.Fprint(os.Stderr, line, "\r")
		}
	}
	return pace
}

// relay runs a command on one node, and prints what it prints.
func (s *session) relay(command *cobra.Command, node cluster.Node, timeout time.Duration, args ...string) error {
	timeout = cmp.Or(s.timeout, timeout)
	ctx, cancel := context.WithTimeoutCause(command.Context(), timeout, fmt.Errorf("no answer within %s", timeout))
	defer cancel()
	args = append(args, fmt.Sprint("--json=", s.asJSON))
	var stderr strings.Builder
	err := s.client.Run(ctx, node, args, command.OutOrStdout(), &stderr)
	// The node calls itself "this node".
	fmt.Fprint(command.ErrOrStderr(), strings.Replace(stderr.String(), "twill: ", "twill: "+node.Name+": ", 1))
	if err != nil {
		return fmt.Errorf("%s: %w", node.Name, err)
	}
	return nil
}

// connections is a cli.Source.
func (s *session) connections(ctx context.Context, query connections.Query, visit func(connections.Report) error) error {
	if err := s.connect(ctx, s.node); err != nil {
		return err
	}
	return s.client.Connections(ctx, s.nodes, query, s.pace(slowTimeout), visit)
}

// printAll asks every node, and prints the answers as JSON or with asText.
func printAll[T any](command *cobra.Command, s *session, query cluster.Query, asText func(io.Writer, []cluster.Answer[T])) error {
	answers := cluster.Ask[T](command.Context(), s.client, s.nodes, query)
	return cmp.Or(cli.Print(command.OutOrStdout(), answers, s.asJSON, asText), cluster.Incomplete(answers))
}
