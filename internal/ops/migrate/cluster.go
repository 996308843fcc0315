// Package migrate changes a whole cluster through its API server: it installs or
// upgrades twill, takes over from Flannel, goes back, or removes twill.
//
// Each command works out its next step from what the cluster holds, so running
// it again carries on from wherever it stopped.
package migrate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
)

// Options are the settings of the commands.
type Options struct {
	Server *rest.Config
	// Namespace, if set, is the only one in which to look for the DaemonSet.
	Namespace string
	// Image is twill's.
	Image string
	// PullSecrets are added to the pods. One written NAMESPACE/NAME is copied from there.
	PullSecrets []string
	// HealthPort serves the readiness probe where Flannel's flags name no port.
	HealthPort uint16
	// Timeout bounds each wait for one node.
	Timeout time.Duration
	DryRun  bool
	// ReadFlags returns the value of each of the agent's flags under a
	// container's arguments and variables, or why the agent would refuse them.
	ReadFlags func(args []string, env map[string]string) (map[string]string, error)
	Out       io.Writer
}

// A cluster is the DaemonSet of the pod network, and the way to it.
type cluster struct {
	Options
	api             api
	namespace, name string
	daemonSet       tree
	// record is nil unless a takeover has begun.
	record *record
	// envFrom holds the variables that the agent takes from ConfigMaps.
	envFrom map[string]string
}

var errNoDaemonSet = errors.New("no DaemonSet runs " + agentPath)

// open returns the cluster with errNoDaemonSet too.
func open(ctx context.Context, options Options) (*cluster, error) {
	a, err := connect(options.Server)
	if err != nil {
		return nil, err
	}
	c := &cluster{Options: options, api: a, envFrom: map[string]string{}}
	if err := c.findDaemonSet(ctx); err != nil {
		return c, err
	}
	return c, errors.Join(c.loadRecord(ctx), c.loadEnvFrom(ctx))
}

func (c *cluster) loadEnvFrom(ctx context.Context) error {
	for _, source := range c.template().agent().list("envFrom") {
		if source.at("configMapRef") == nil {
			continue
		}
		found, err := get[struct{ Data map[string]string }](ctx, c.api, pathOf(c.configMap(source.at("configMapRef").name())))
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		for name, value := range found.Data {
			c.envFrom[source.text("prefix")+name] = value
		}
	}
	return nil
}

func (c *cluster) findDaemonSet(ctx context.Context) error {
	all, err := list[tree](ctx, c.api, pathOf(tree{"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": tree{"namespace": c.Namespace}}))
	if err != nil {
		return err
	}
	var found []string
	for _, daemonSet := range all {
		if (template{daemonSet.at("spec", "template")}).agent() != nil {
			daemonSet["apiVersion"], daemonSet["kind"] = "apps/v1", "DaemonSet"
			c.daemonSet, found = daemonSet, append(found, describe(daemonSet))
		}
	}
	if len(found) == 0 {
		return fmt.Errorf("%w; check the kubeconfig's context and --namespace", errNoDaemonSet)
	} else if len(found) > 1 {
		return fmt.Errorf("several DaemonSets run %s (%s); choose one with --namespace, or delete those that run nowhere", agentPath, strings.Join(found, ", "))
	}
	c.namespace, c.name = c.daemonSet.at("metadata").text("namespace"), c.daemonSet.at("metadata").name()
	return nil
}

func (c *cluster) printLine(format string, args ...any) { fmt.Fprintf(c.Out, format+"\n", args...) }

// template returns the DaemonSet's template as it was found.
func (c *cluster) template() template { return template{c.daemonSet.at("spec", "template")} }

// image returns twill's image, or "". The DaemonSet's comes before the record's,
// since it may have been upgraded some other way.
func (c *cluster) image() string {
	switch {
	case c.Image != "":
		return c.Image
	case c.template().runsTwill():
		return c.template().agent().text("image")
	case c.record != nil:
		return c.record.Image
	}
	return ""
}

func (c *cluster) configMap(name string) tree {
	return tree{"apiVersion": "v1", "kind": "ConfigMap", "metadata": tree{"namespace": c.namespace, "name": name}}
}

// setSpec replaces fields of the DaemonSet's spec, all at once.
func (c *cluster) setSpec(ctx context.Context, fields tree) error {
	var patch []tree
	for key, value := range fields {
		patch = append(patch, tree{"op": "add", "path": "/spec/" + key, "value": value})
	}
	text, err := json.Marshal(patch)
	if err == nil {
		err = c.api.Patch(types.JSONPatchType).AbsPath(pathOf(c.daemonSet)).Body(text).Do(ctx).Error()
	}
	if err != nil {
		return fmt.Errorf("changing %s: %w", describe(c.daemonSet), err)
	}
	return nil
}

func (c *cluster) podsPath() string { return "/api/v1/namespaces/" + c.namespace + "/pods" }

// agents returns the DaemonSet's pods: those on one node, or with "" all that have a node.
func (c *cluster) agents(ctx context.Context, node string) ([]pod, error) {
	var labels metav1.LabelSelector
	err := json.Unmarshal(c.daemonSet.at("spec", "selector").bytes(), &labels)
	selector, selectorErr := metav1.LabelSelectorAsSelector(&labels)
	if err := errors.Join(err, selectorErr); err != nil {
		return nil, err
	}
	field := "spec.nodeName=" + node
	if node == "" {
		field = "spec.nodeName!="
	}
	pods, err := list[pod](ctx, c.api, c.podsPath(), "labelSelector", selector.String(), "fieldSelector", field)
	return slices.DeleteFunc(pods, func(p pod) bool {
		owner := metav1.GetControllerOf(&p.Metadata)
		return owner == nil || string(owner.UID) != c.daemonSet.at("metadata").text("uid")
	}), err
}

// nodes names the nodes that run an agent. Those whose agent is not ready come
// first, so that a run which stopped at one gets no further until it is fixed.
func (c *cluster) nodes(ctx context.Context) ([]string, error) {
	pods, err := c.agents(ctx, "")
	var unready, ready []string
	for _, p := range pods {
		if p.ready() {
			ready = append(ready, p.node())
		} else {
			unready = append(unready, p.node())
		}
	}
	slices.Sort(unready)
	slices.Sort(ready)
	ready = slices.DeleteFunc(ready, func(node string) bool { return slices.Contains(unready, node) })
	return slices.Compact(append(unready, ready...)), err
}
