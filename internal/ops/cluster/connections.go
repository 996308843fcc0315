package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"twill/internal/connections"
	"twill/internal/finding"
)

// Connections hands visit each report of each node, one at a time, until the
// query or ctx ends. It returns an error that names the nodes that failed. A
// watch that has no end also reports each at once, in a note. A node counts for
// progress with its first report.
func (c *Client) Connections(ctx context.Context, nodes []Node, query connections.Query, pace Pace, visit func(connections.Report) error) error {
	var mu sync.Mutex
	failed, countOne := tally{}, pace.counter(len(nodes))
	group, running := errgroup.WithContext(ctx)
	if !query.Follow {
		group.SetLimit(parallelism)
	}
	for _, node := range nodes {
		group.Go(func() (visitErr error) {
			count := sync.OnceFunc(countOne)
			defer count()
			failure := c.follow(running, node, query, pace.Timeout, func(report connections.Report) bool {
				count()
				if query.Watch && len(nodes) > 1 {
					// Both ends' nodes see it, and a watch cannot wait to merge them.
					report.Connections = slices.DeleteFunc(report.Connections, func(one connections.Connection) bool {
						return one.Verdict == connections.Allowed && one.Source.Node != "" && one.Source.Node != node.Name
					})
				}
				mu.Lock()
				defer mu.Unlock()
				visitErr = visit(report)
				return visitErr == nil
			})
			if visitErr != nil || failure == "" || running.Err() != nil {
				return visitErr
			}
			mu.Lock()
			defer mu.Unlock()
			if failed.add(failure, node.Name); query.Watch {
				return visit(connections.Report{Notes: []string{node.Name + ": " + failure}})
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil || len(failed) == 0 {
		return err
	}
	var reasons []string
	for _, reason := range failed.commonest() {
		reasons = append(reasons, fmt.Sprintf("%s (%s)", finding.Some(slices.Sorted(slices.Values(failed[reason]))), reason))
	}
	return fmt.Errorf("the connections of some nodes are missing: %s", finding.Some(reasons))
}

// follow reads one node's reports while visit returns true, and returns why it failed, or "".
func (c *Client) follow(ctx context.Context, node Node, query connections.Query, timeout time.Duration, visit func(connections.Report) bool) string {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	// A node that follows sends a report every second, so silence is a failure.
	silence := time.AfterFunc(timeout, func() { cancel(fmt.Errorf("no answer within %s", timeout)) })
	defer silence.Stop()

	// A runtime lets a command outlive its caller, so this one ends when its input closes.
	input, keepOpen := io.Pipe()
	defer keepOpen.Close()
	output, stdout := io.Pipe()
	encoded, _ := json.Marshal(query) // Strings and numbers always encode.
	var stderr bytes.Buffer
	ended := make(chan error, 1)
	go func() {
		ended <- c.run(ctx, node, []string{"connections", "--relay=" + string(encoded)}, input, stdout, &stderr)
		_ = stdout.Close()
	}()
	var readErr error
	for decoder := json.NewDecoder(output); readErr == nil && decoder.More(); {
		var report connections.Report
		if readErr = decoder.Decode(&report); readErr == nil {
			if silence.Stop(); !visit(report) {
				readErr = context.Canceled
			}
			silence.Reset(timeout)
		}
	}
	_ = output.Close()
	cancel(readErr)
	if err := cmp.Or(<-ended, readErr); err != nil {
		return node.explain(err, stderr.String())
	}
	return ""
}
