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

// jobPod returns a pod for one node.
func (c *cluster) jobPod(name string, spec tree, node string) tree {
	// A node's name may be too long to be part of a pod's.
	digest := sha256.Sum256([]byte(node))
	object := tree{"apiVersion": "v1", "kind": "Pod", "spec": spec.clone(), "metadata": tree{
		"namespace": c.namespace, "name": fmt.Sprintf("%s-%x", name, digest[:6]), "labels": tree{"app": "twill-job"},
	}}
	object.at("spec")["nodeName"] = node
	return object
}

// startPod replaces any pod of that name, and waits until it has got far enough.
// One that fails stays, for its log, until the next try. One that never starts has no log, and goes.
func (c *cluster) startPod(ctx context.Context, object tree, enough func(pod) bool) (job pod, err error) {
	path := pathOf(object)
	err = c.await(ctx, func() error {
		if _, err := get[pod](ctx, c.api, path); !apierrors.IsNotFound(err) {
			return errors.Join(err, c.api.remove(ctx, path), fmt.Errorf("%s, of an earlier try, is still there", describe(object)))
		}
		return c.api.apply(ctx, object)
	})
	if err != nil {
		return job, err
	}
	err = c.await(ctx, func() error {
		found, err := get[pod](ctx, c.api, path)
		if err != nil {
			return err
		}
		if job = found; !enough(job) && job.Status.Phase != "Failed" {
			return errors.New(job.notReadyReason())
		}
		return nil
	})
	switch {
	case job.Status.Phase == "Failed":
		err = fmt.Errorf("%s failed: %s", describe(object), job.terminationMessage())
	case err != nil && (job.Status.Phase == "" || job.Status.Phase == "Pending"):
		err = errors.Join(err, c.api.remove(context.WithoutCancel(ctx), path))
	}
	return job, err
}

// runOnce runs a pod on a node to its end, and returns its termination message.
func (c *cluster) runOnce(ctx context.Context, spec tree, node string) (string, error) {
	object := c.jobPod("twill-job", spec, node)
	job, err := c.startPod(ctx, object, func(p pod) bool { return p.Status.Phase == "Succeeded" })
	if err != nil {
		return "", err
	}
	return job.terminationMessage(), c.api.remove(ctx, pathOf(object))
}
