package migrate

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// terminationLog is where a container leaves a message for its pod's status.
const terminationLog = "/dev/termination-log"

// sharedFlags are the agent's flags that `twill uninstall` needs too.
var sharedFlags = []string{
	"kube-subnet-mgr", "kube-api-url", "kubeconfig-file", "kube-annotation-prefix", "subnet-file", "state-dir", "sysctl-dir", "bpf-dir",
}

// job returns the spec of a pod in which the agent's container runs another command, once.
func (t template) job(args ...string) tree {
	t = template{t.clone()}
	spec, container := t.spec(), t.agent()
	container["command"], container["args"], container["terminationMessagePath"] = []string{"twill"}, args, terminationLog
	container.remove("ports", "livenessProbe", "readinessProbe", "startupProbe", "lifecycle", "resources")
	spec["containers"], spec["restartPolicy"], spec["tolerations"] = []tree{container}, "Never", []tree{{"operator": "Exists"}}
	spec.remove("initContainers", "affinity", "nodeSelector")
	return spec
}

// uninstaller returns the spec of a pod that runs `twill uninstall` once. It
// has what twill's agent and init container have between them, and may write to it.
func (c *cluster) uninstaller(twill template, args ...string) (tree, error) {
	flags, err := c.flags(twill)
	if err != nil {
		return nil, err
	}
	args = append([]string{"uninstall"}, args...)
	for _, name := range sharedFlags {
		if flags[name] != "" {
			args = append(args, "--"+name+"="+flags[name])
		}
	}
	t := template{twill.clone()}
	spec, container := t.spec(), t.agent()
	container.add("volumeMounts", "mountPath", t.installer().list("volumeMounts")...)
	args = append(args, slices.DeleteFunc(commandLine(t.installer()), func(arg string) bool { return !strings.HasPrefix(arg, "--cni-") })...)
	for _, mount := range container.list("volumeMounts") {
		if spec.find("volumes", "name", mount.name()).at("hostPath") != nil {
			mount.remove("readOnly")
		}
	}
	capabilities := container.ensure("securityContext", "capabilities")
	capabilities["add"] = append(capabilities.texts("add"), "DAC_OVERRIDE")
	return t.job(args...), nil
}

// runOnce runs a pod on a node to its end, and returns its termination message.
// One that fails stays, for its log, until the next try. One that never starts has no log, and goes.
func (c *cluster) runOnce(ctx context.Context, spec tree, node string) (string, error) {
	// A node's name may be too long to be part of a pod's.
	digest := sha256.Sum256([]byte(node))
	object := tree{"apiVersion": "v1", "kind": "Pod", "spec": spec.clone(), "metadata": tree{
		"namespace": c.namespace, "name": fmt.Sprintf("twill-job-%x", digest[:6]), "labels": tree{"app": "twill-job"},
	}}
	object.at("spec")["nodeName"] = node
	path := pathOf(object)

	err := c.await(ctx, func() error {
		if _, err := get[pod](ctx, c.api, path); !apierrors.IsNotFound(err) {
			return errors.Join(err, c.api.remove(ctx, path), fmt.Errorf("%s, of an earlier try, is still there", describe(object)))
		}
		return c.api.apply(ctx, object)
	})
	if err != nil {
		return "", err
	}
	var job pod
	err = c.await(ctx, func() error {
		found, err := get[pod](ctx, c.api, path)
		if err != nil {
			return err
		}
		if job = found; job.Status.Phase != "Succeeded" && job.Status.Phase != "Failed" {
			return errors.New(job.notReadyReason())
		}
		return nil
	})
	if err != nil {
		if job.Status.Phase == "" || job.Status.Phase == "Pending" {
			err = errors.Join(err, c.api.remove(context.WithoutCancel(ctx), path))
		}
		return "", err
	}
	if job.Status.Phase == "Failed" {
		return "", fmt.Errorf("%s failed: %s", describe(object), job.terminationMessage())
	}
	return job.terminationMessage(), c.api.remove(ctx, path)
}
