package migrate_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"twill/deploy"
	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

// applyModes holds kubectl's flags for each way to apply.
var applyModes = [][]string{nil, {"--server-side"}, {"--server-side", "--force-conflicts"}}

// inEachMode runs a test on a new cluster with client-side apply, and with server-side.
func inEachMode(t *testing.T, test func(c *cluster, flags []string)) {
	for _, flags := range applyModes[:2] {
		t.Run(fmt.Sprint(flags), func(t *testing.T) { test(newCluster(t, setup{none: true}), flags) })
	}
}

// tryApply returns what kubectl refused, or "".
func (c *cluster) tryApply(manifest []byte, flags ...string) string {
	c.Helper()
	path := c.TempDir() + "/manifest.yaml"
	c.must(os.WriteFile(path, manifest, 0o600))
	args := append([]string{"--kubeconfig=" + c.API.Kubeconfig, "--cache-dir=/run/kubectl", "apply", "--validate=false", "--filename=" + path}, flags...)
	if _, err := c.Outside.Exec(sandbox.Tool(c.T, "kubectl"), args...); err != nil {
		return err.Error()
	}
	return ""
}

func edited(t *testing.T, manifest []byte, old, replacement string) []byte {
	t.Helper()
	if !bytes.Contains(manifest, []byte(old)) {
		t.Fatalf("the manifest has no %q", old)
	}
	return bytes.ReplaceAll(manifest, []byte(old), []byte(replacement))
}

func TestTheManifestLeavesAnotherDaemonSetAlone(t *testing.T) {
	for name, s := range map[string]setup{
		"Flannel's manifest": {upstream: lab.HasFlannel()}, "Flannel's chart": {chart: true}, "the released manifest": {released: true},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, s)
			objects := func() string {
				return c.kubectl("get", "--namespace="+namespace, "--output=jsonpath={range .items[*]}{.spec}{.data}{.rules}{.subjects}{end}",
					"daemonset/"+daemonSet, "configmap/kube-flannel-cfg", "clusterrole/flannel", "clusterrolebinding/flannel")
			}
			before := objects()
			for _, flags := range applyModes {
				// Without force, the server may first refuse for its conflicts.
				if refusal := c.tryApply(deploy.Manifest, flags...); refusal == "" || len(flags) != 1 && !strings.Contains(refusal, "use-twill-install-cluster") {
					t.Errorf("apply %s does not say what to do: %s", flags, refusal)
				}
				if diff := cmp.Diff(before, objects()); diff != "" {
					t.Errorf("apply %s changed its objects:\n%s", flags, diff)
				}
			}
			if s.upstream || s.released {
				t.Log("its agent still starts, beside the objects that were accepted")
				c.addNodes(1)[0].addPod()
			}
		})
	}
}

func TestALaterManifestUpgradesAndKeepsSettings(t *testing.T) {
	inEachMode(t, upgradeKeepsSettings)
}

func upgradeKeepsSettings(c *cluster, flags []string) {
	t := c.T
	c.apply(deploy.Manifest, flags...)
	c.kubectl("create", "configmap", "--namespace="+namespace, "kube-flannel-cfg", `--from-literal=net-conf.json={"Network": "10.240.0.0/12"}`)
	c.kubectl("set", "env", "--namespace="+namespace, "daemonset/"+daemonSet, "--containers=kube-flannel",
		"FLANNELD_SUBNET_FILE=/run/flannel/other.env", "FLANNELD_NETWORK_POLICY=audit", "FLANNELD_KUBE_ANNOTATION_PREFIX=example.com")
	c.apply(edited(t, deploy.Manifest, twillImage, newerImage), flags...)
	if image := c.daemonSet().Spec.Template.Spec.Containers[0].Image; image != newerImage {
		t.Errorf("the image is %s", image)
	}
	node := c.addNodes(1)[0]
	if env, _ := node.ReadFile("/run/flannel/other.env"); !strings.Contains(env, "10.240.0.0/12") || node.Object().Annotations["example.com/public-ip"] == "" {
		t.Errorf("the agent wrote %q, and the annotations %v", env, node.Object().Annotations)
	}
	c.wantTwill([]*kubelet{node}, "audit")
}

func TestALaterManifestUndoesNoEdit(t *testing.T) { inEachMode(t, upgradeUndoesNoEdit) }

func upgradeUndoesNoEdit(c *cluster, flags []string) {
	t := c.T
	own := edited(t, deploy.Manifest, `- "--ip-masq"`, `- "--iface=eth1"`)
	own = edited(t, own, `FLANNELD_NETWORK_POLICY: "enforce"`, `FLANNELD_NETWORK_POLICY: "audit"`)
	own = edited(t, own, `"Backend": {`, `"Network": "10.240.0.0/12", "Backend": {`)
	later := edited(t, deploy.Manifest, twillImage, newerImage)
	c.apply(own, flags...)
	// The server takes a moment to load a policy.
	lab.Eventually(t, func() error {
		if !strings.Contains(c.tryApply(later, "--dry-run=server"), "twill install --cluster") {
			return errors.New("a manifest may undo the edits")
		}
		return nil
	})
	c.kubectl("annotate", "--namespace="+namespace, "daemonset/"+daemonSet, "argocd.argoproj.io/tracking-id=net")
	c.addBareNodes(1)[0].refused = true
	c.fails(installing, `networkPolicy: "audit"`, `tunnelFilter: "enforce"`)
	before := c.settings()
	for _, flags := range [][]string{flags, applyModes[2]} {
		if refusal := c.tryApply(later, flags...); refusal == "" || c.settings() != before {
			t.Fatalf("apply %s said %q, and left:\n%s", flags, refusal, c.settings())
		}
	}

	t.Log("the same edits may be applied again, and an operator may undo them")
	c.apply(edited(t, own, twillImage, newerImage), flags...)
	c.kubectl("patch", "--namespace="+namespace, "daemonset/"+daemonSet, "--type=json", "--patch",
		`[{"op": "replace", "path": "/spec/template/spec/containers/0/args/0", "value": "--ip-masq"}]`)

	t.Log("a variable that the manifest's text had stays too")
	const variable = "- {name: FLANNELD_BPF_DIR,"
	c.tryApply(edited(t, later, variable, "- {name: FLANNELD_IFACE, value: eth1}\n            "+variable), flags...)
	if refusal := c.tryApply(later, flags...); !strings.Contains(refusal, "your setting of FLANNELD_IFACE") {
		t.Errorf("kubectl said %q", refusal)
	}
}
