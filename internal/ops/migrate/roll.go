package migrate

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"twill/internal/backoff"
)

// onDelete has the DaemonSet's controller replace no pod until twill deletes it.
var onDelete = tree{"type": "OnDelete"}

// eachNode does one node at a time, shows progress, and stops at the first that fails.
func (c *cluster) eachNode(ctx context.Context, nodes []string, do func(node string) (outcome string, err error)) error {
	for i, name := range nodes {
		fmt.Fprintf(c.Out, "[%d/%d] %s: ", i+1, len(nodes), name)
		began := time.Now()
		if _, err := get[node](ctx, c.api, "/api/v1/nodes/"+name); apierrors.IsNotFound(err) {
			c.printLine("has left the cluster")
			continue
		}
		outcome, err := do(name)
		if err != nil {
			c.printLine("failed")
			return fmt.Errorf("stopped at %s: %w", name, err)
		}
		first, rest, more := strings.Cut(outcome, "\n")
		c.printLine("%s (%s)", first, time.Since(began).Round(100*time.Millisecond))
		if more {
			c.printLine("    %s", strings.ReplaceAll(rest, "\n", "\n    "))
		}
	}
	return nil
}

// roll is eachNode for the nodes as they are now, since one may have joined,
// under the old template, after the survey. It waits for any that lacks a pod:
// passing over it would have each further run take the agent from one more node.
func (c *cluster) roll(ctx context.Context, do func(node string) (string, error)) error {
	var nodes []string
	err := c.await(ctx, func() error {
		set, err := get[daemonSet](ctx, c.api, pathOf(c.daemonSet))
		if err != nil {
			return err
		}
		if set.Status.ObservedGeneration < set.Metadata.Generation {
			return errors.New("the DaemonSet's controller has not seen the change; check kube-controller-manager")
		}
		if nodes, err = c.nodes(ctx); err == nil && len(nodes) < set.Status.DesiredNumberScheduled {
			return fmt.Errorf("only %d of %d nodes have an agent's pod; see `kubectl -n %s describe daemonset %s`",
				len(nodes), set.Status.DesiredNumberScheduled, c.namespace, c.name)
		}
		return err
	})
	if err != nil {
		return err
	}
	return c.eachNode(ctx, nodes, do)
}

// await calls check until it returns nil. An API server that is briefly away
// is waited out like anything else; one that refuses is not.
func (c *cluster) await(ctx context.Context, check func() error) error {
	deadline, pace := time.Now().Add(c.Timeout), backoff.Backoff{Min: 50 * time.Millisecond, Max: 300 * time.Millisecond}
	for {
		err := check()
		if err == nil || apierrors.IsForbidden(err) || apierrors.IsInvalid(err) {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("after %s, %w", c.Timeout, err)
		}
		if backoff.Sleep(ctx, pace.Next()); ctx.Err() != nil {
			return errors.New("interrupted")
		}
	}
}

// replaceAgent deletes a node's agent unless it is the wanted kind, and waits
// until one of that kind is ready.
func (c *cluster) replaceAgent(ctx context.Context, node string, wanted func(pod) bool) error {
	return c.await(ctx, func() error {
		pods, err := c.agents(ctx, node)
		if err != nil {
			return err
		}
		for _, p := range pods {
			switch {
			case p.Metadata.DeletionTimestamp != nil:
				return fmt.Errorf("the pod %s has not ended; check the node's kubelet", p.Metadata.Name)
			case !wanted(p):
				return errors.Join(c.api.remove(ctx, c.podsPath()+"/"+p.Metadata.Name), fmt.Errorf("the pod %s is still of the old template", p.Metadata.Name))
			case !p.ready():
				return errors.New(p.notReadyReason())
			}
		}
		if len(pods) == 0 {
			return fmt.Errorf("the node has no agent's pod; see `kubectl -n %s describe daemonset %s`", c.namespace, c.name)
		}
		return nil
	})
}
