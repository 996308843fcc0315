package lab

import (
	"context"
	"strings"

	"golang.org/x/sys/unix"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"

	"twill/deploy"
)

func (p *controlPlane) apply(t T, manifest []byte) {
	t.Helper()
	objects, err := deploy.Objects(manifest)
	must(t, err)
	client, err := dynamic.NewForConfig(p.admin)
	must(t, err)
	for _, object := range objects {
		resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
		_, err := client.Resource(resource).Namespace(object.GetNamespace()).
			Apply(context.Background(), object.GetName(), object, metav1.ApplyOptions{FieldManager: "lab", Force: true})
		if err != nil {
			t.Fatalf("apply %s %s (a namespaced object must name its namespace): %v", object.GetKind(), object.GetName(), err)
		}
	}
}

// shipped is how deploy/kube-flannel.yml runs twill, which the lab follows.
type shipped struct {
	daemonSet appsv1.DaemonSet
	conflist  string
	// modes holds the variables that come from a ConfigMap.
	modes map[string]string
}

func readManifest(t T) (s shipped) {
	t.Helper()
	objects, err := deploy.Objects(deploy.Manifest)
	must(t, err)
	for _, object := range objects {
		switch object.GetKind() {
		case "DaemonSet":
			must(t, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &s.daemonSet))
		case "ConfigMap":
			var config corev1.ConfigMap
			must(t, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &config))
			if conflist, found := config.Data["cni-conf.json"]; found {
				s.conflist = conflist
			} else {
				s.modes = config.Data
			}
		}
	}
	return s
}

func (s shipped) container() corev1.Container { return s.daemonSet.Spec.Template.Spec.Containers[0] }

// env leaves out what the kubelet fills in, and paths of the container's mounts.
func (s shipped) env() (env []string) {
	for name, value := range s.modes {
		env = append(env, name+"="+value)
	}
	for _, variable := range s.container().Env {
		if variable.ValueFrom == nil && !strings.HasPrefix(variable.Value, "/") {
			env = append(env, variable.Name+"="+variable.Value)
		}
	}
	return env
}

var capabilityNumbers = map[corev1.Capability]int{
	"NET_ADMIN": unix.CAP_NET_ADMIN, "NET_RAW": unix.CAP_NET_RAW, "NET_BIND_SERVICE": unix.CAP_NET_BIND_SERVICE,
	"BPF": unix.CAP_BPF, "PERFMON": unix.CAP_PERFMON, "SYS_ADMIN": unix.CAP_SYS_ADMIN,
	"SYS_RESOURCE": unix.CAP_SYS_RESOURCE, "DAC_OVERRIDE": unix.CAP_DAC_OVERRIDE,
}

func (s shipped) capabilities(t T) (numbers []int) {
	t.Helper()
	for _, name := range s.container().SecurityContext.Capabilities.Add {
		number, known := capabilityNumbers[name]
		if !known {
			t.Fatalf("the manifest asks for %s: add it to the lab's capabilityNumbers", name)
		}
		numbers = append(numbers, number)
	}
	return numbers
}
