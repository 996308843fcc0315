// Package deploy tests the chart and the manifest, with helm and on a real API server.
package deploy

import (
	"encoding/json"
	"os/exec"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"twill/deploy"
	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

const (
	chart     = "../../deploy/chart"
	namespace = "kube-flannel"
)

func TestMain(m *testing.M) { lab.Main(m) }

// template returns what `helm template` prints, errors included.
func template(t *testing.T, args ...string) (string, error) {
	t.Helper()
	args = append([]string{"template", "twill", chart, "--namespace", namespace, "--kube-version=1.30.0"}, args...)
	out, err := exec.Command(sandbox.Tool(t, "helm"), args...).CombinedOutput()
	return string(out), err
}

func render(t *testing.T, args ...string) string {
	t.Helper()
	manifest, err := template(t, args...)
	if err != nil {
		t.Fatalf("helm template: %v\n%s", err, manifest)
	}
	return manifest
}

// find returns a manifest's first object of a kind, or nil.
func find[T any](t *testing.T, manifest, kind string) *T {
	t.Helper()
	objects, err := deploy.Objects([]byte(manifest))
	must(t, err)
	for _, object := range objects {
		if object.GetKind() == kind {
			typed := new(T)
			must(t, runtime.DefaultUnstructuredConverter.FromUnstructuredWithValidation(object.Object, typed, true))
			return typed
		}
	}
	return nil
}

func variable(container corev1.Container, name string) string {
	for _, v := range container.Env {
		if v.Name == name {
			return v.Value
		}
	}
	return ""
}

// canonical returns JSON with its keys in order and no spaces.
func canonical(t *testing.T, text string) string {
	t.Helper()
	var value any
	must(t, json.Unmarshal([]byte(text), &value))
	compact, err := json.Marshal(value)
	must(t, err)
	return string(compact)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
