package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
)

// stopLabel is one that no Node has. Selecting it ends every agent, and keeps
// the DaemonSet for a run that has to carry on.
const stopLabel = "twill/uninstalling"

// Uninstall stops the agents, runs `twill uninstall` on every node, and deletes
// the DaemonSet. Force goes ahead although pods use the network.
func Uninstall(ctx context.Context, options Options, force bool) error {
	c, err := open(ctx, options)
	if err != nil {
		return err
	}
	if !c.template().runsTwill() {
		return fmt.Errorf("%s runs Flannel, not twill", describe(c.daemonSet))
	}
	var args []string
	if force {
		args = append(args, "--force")
	}
	remover, err := c.uninstaller(c.template(), args...)
	if err != nil {
		return err
	}
	nodes, err := c.selectedNodes(ctx)
	if err != nil {
		return err
	}
	c.printLine("plan: stop the agents of %s at %s, uninstall twill from %s, and delete the DaemonSet", describe(c.daemonSet), c.Server.Host, some(nodes))
	if !force {
		if err := c.refuseUnderPods(ctx, nodes); err != nil {
			return err
		}
	}
	if c.DryRun {
		return nil
	}
	if err := c.uninstall(ctx, remover, nodes); err != nil {
		return fmt.Errorf("%w. Run this again to carry on", err)
	}
	c.printLine("twill is off every node. Delete the rest with `kubectl delete --ignore-not-found -f kube-flannel.yml`, or `helm uninstall`.")
	return nil
}

// selectedNodes names the nodes that may have run an agent, whether or not they do now.
func (c *cluster) selectedNodes(ctx context.Context) (names []string, err error) {
	wanted, selector := labels.Set{"kubernetes.io/os": "linux"}, c.template().spec().at("nodeSelector")
	for key := range selector {
		wanted[key] = selector.text(key)
	}
	delete(wanted, stopLabel)
	nodes, err := list[node](ctx, c.api, "/api/v1/nodes", "labelSelector", wanted.String())
	for _, n := range nodes {
		names = append(names, n.Metadata.Name)
	}
	return names, err
}

func (c *cluster) refuseUnderPods(ctx context.Context, nodes []string) error {
	pods, err := list[pod](ctx, c.api, "/api/v1/pods", "fieldSelector", "spec.hostNetwork=false,status.phase!=Succeeded,status.phase!=Failed")
	var attached []string
	for _, p := range pods {
		if slices.Contains(nodes, p.node()) {
			attached = append(attached, p.Metadata.Namespace+"/"+p.Metadata.Name)
		}
	}
	if len(attached) > 0 {
		return fmt.Errorf("these pods would lose their network: %s; drain the nodes first, or pass --force", some(attached))
	}
	return err
}

func (c *cluster) uninstall(ctx context.Context, remover tree, nodes []string) error {
	stopped := c.template().clone()
	stopped.ensure("spec", "nodeSelector")[stopLabel] = "true"
	if err := c.setSpec(ctx, tree{"template": stopped}); err != nil {
		return err
	}
	err := c.eachNode(ctx, nodes, func(node string) (string, error) {
		err := c.await(ctx, func() error {
			pods, err := c.agents(ctx, node)
			if len(pods) > 0 {
				return errors.New("its agent has not ended; check the node's kubelet")
			}
			return err
		})
		if err == nil {
			_, err = c.runOnce(ctx, remover, node)
		}
		return "uninstalled", err
	})
	if err != nil {
		return err
	}
	objects := []tree{c.daemonSet}
	if c.record != nil {
		access := c.access("", "")
		objects = slices.Concat(objects, []tree{c.configMap(recordName)}, access.rights, access.admission)
	}
	return c.api.removeAll(ctx, objects)
}
