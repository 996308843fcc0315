package deploy

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// test/operate runs the rules and the dashboard's queries. This sees that the chart carries them.
func TestTheChartOffersMonitoring(t *testing.T) {
	t.Parallel()
	if strings.Contains(render(t), "monitoring.coreos.com") {
		t.Error("by default the chart must need none of Prometheus's resources")
	}
	manifest := render(t, `--set-json=twill.monitoring={"podMonitor": true, "rules": true, "dashboard": true, "labels": {"release": "prometheus"}}`)

	monitor := find[struct {
		metav1.TypeMeta `json:",inline"`
		Metadata        metav1.ObjectMeta `json:"metadata"`
		Spec            struct {
			Selector  metav1.LabelSelector `json:"selector"`
			Endpoints []struct {
				Port        string                 `json:"port"`
				Relabelings []runtime.RawExtension `json:"relabelings"`
			} `json:"podMetricsEndpoints"`
		} `json:"spec"`
	}](t, manifest, "PodMonitor")
	pod := find[appsv1.DaemonSet](t, manifest, "DaemonSet").Spec.Template
	if !labels.SelectorFromSet(monitor.Spec.Selector.MatchLabels).Matches(labels.Set(pod.Labels)) || monitor.Metadata.Labels["release"] != "prometheus" ||
		!slices.ContainsFunc(pod.Spec.Containers[0].Ports, func(p corev1.ContainerPort) bool { return p.Name == monitor.Spec.Endpoints[0].Port }) {
		t.Errorf("the PodMonitor misses the agents, or its labels: %+v", monitor)
	}

	rules := find[struct {
		metav1.TypeMeta `json:",inline"`
		Metadata        metav1.ObjectMeta    `json:"metadata"`
		Spec            runtime.RawExtension `json:"spec"`
	}](t, manifest, "PrometheusRule")
	want, err := os.ReadFile("../../deploy/alerts.yml")
	must(t, err)
	want, err = yaml.YAMLToJSON(want)
	must(t, err)
	if diff := cmp.Diff(canonical(t, string(want)), canonical(t, string(rules.Spec.Raw))); diff != "" {
		t.Errorf("run `make manifest` (-alerts.yml +chart):\n%s", diff)
	}

	dashboard := find[corev1.ConfigMap](t, render(t, "--set=twill.monitoring.dashboard=true", "--show-only=templates/monitoring.yaml"), "ConfigMap")
	want, err = os.ReadFile(chart + "/files/dashboard.json")
	must(t, err)
	if dashboard.Labels["grafana_dashboard"] != "1" || canonical(t, dashboard.Data["twill.json"]) != canonical(t, string(want)) {
		t.Errorf("the dashboard's ConfigMap is %+v", dashboard)
	}

	if out, err := template(t, "--set=twill.monitoring.podMonitor=true,flannel.healthz.port=0"); err == nil || !strings.Contains(out, "flannel.healthz.port") {
		t.Errorf("a PodMonitor with no port to scrape: %v\n%s", err, out)
	}
}
