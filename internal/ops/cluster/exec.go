package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
)

// parallelism is how many nodes are asked at once.
const parallelism = 100

// Run runs twill with args on a node. If it exits with a failure, the error is
// a k8s.io/client-go/util/exec.ExitError.
func (c *Client) Run(ctx context.Context, node Node, args []string, stdout, stderr io.Writer) error {
	return c.run(ctx, node, args, nil, stdout, stderr)
}

func (c *Client) run(ctx context.Context, node Node, args []string, stdin io.Reader, stdout, stderr io.Writer) error {
	if node.unavailable != "" {
		return errors.New(node.unavailable)
	}
	target := c.core.RESTClient().Post().Namespace(node.namespace).Resource("pods").Name(node.pod).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{
			Container: node.container, Command: append([]string{"twill"}, args...), Stdin: stdin != nil, Stdout: true, Stderr: true,
		}, scheme.ParameterCodec).URL()
	// As kubectl: proxies pass WebSockets, and servers before 1.30 speak only SPDY.
	websocket, websocketErr := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, target.String())
	spdy, spdyErr := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, target)
	executor, err := remotecommand.NewFallbackExecutor(websocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err := cmp.Or(websocketErr, spdyErr, err); err != nil {
		return err
	}
	// The library doesn't heed ctx during the handshake, and may write after it returns.
	out, errs := &closableWriter{to: stdout}, &closableWriter{to: stderr}
	defer out.close()
	defer errs.close()
	done := make(chan error, 1)
	go func() {
		done <- executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: stdin, Stdout: out, Stderr: errs})
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

type closableWriter struct {
	mu sync.Mutex
	to io.Writer
}

func (w *closableWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.to.Write(p)
}

func (w *closableWriter) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.to = io.Discard
}

// An Answer is what one node said, or why it said nothing.
type Answer[T any] struct {
	Node   string `json:"node"`
	Answer *T     `json:"answer,omitempty"`
	Error  string `json:"error,omitempty"`
}

// A Pace says how long to wait for nodes, and whom to tell meanwhile.
type Pace struct {
	// Timeout is for each node.
	Timeout time.Duration
	// Progress, if set, is told how many nodes have answered or failed.
	Progress func(done, all int)
}

// counter returns a function to call for each of the nodes, from any goroutine.
func (p Pace) counter(all int) func() {
	var mu sync.Mutex
	done := 0
	return func() {
		mu.Lock()
		defer mu.Unlock()
		if done++; p.Progress != nil {
			p.Progress(done, all)
		}
	}
}

// A Query is a command that prints JSON, and how to run it.
type Query struct {
	Args []string
	Pace
}

// Ask runs a query on the nodes, and returns their answers in the same order.
func Ask[T any](ctx context.Context, c *Client, nodes []Node, query Query) []Answer[T] {
	var group errgroup.Group
	group.SetLimit(parallelism)
	answers, count := make([]Answer[T], len(nodes)), query.counter(len(nodes))
	for i, node := range nodes {
		group.Go(func() error {
			answers[i] = askOne[T](ctx, c, node, query)
			count()
			return nil
		})
	}
	_ = group.Wait() // Each failure is in its answer.
	return answers
}

func askOne[T any](ctx context.Context, c *Client, node Node, query Query) Answer[T] {
	ctx, cancel := context.WithTimeoutCause(ctx, query.Timeout, fmt.Errorf("no answer within %s", query.Timeout))
	defer cancel()
	var stdout, stderr bytes.Buffer
	err := c.Run(ctx, node, query.Args, &stdout, &stderr)
	// A command that finds a fault prints its answer, and exits with a failure.
	answer := new(T)
	decodeErr := json.Unmarshal(stdout.Bytes(), answer)
	if decodeErr == nil {
		return Answer[T]{Node: node.Name, Answer: answer}
	}
	return Answer[T]{Node: node.Name, Error: node.explain(cmp.Or(err, decodeErr), stderr.String())}
}

// explain words a failure so that nodes with the same one share a line.
func (n Node) explain(err error, stderr string) string {
	if _, message, found := strings.Cut(stderr, "twill: "); found {
		return strings.TrimSpace(message)
	}
	if n.pod == "" {
		return err.Error()
	}
	return strings.ReplaceAll(err.Error(), n.pod, "<agent>")
}
