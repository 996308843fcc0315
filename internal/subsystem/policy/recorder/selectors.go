package recorder

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"twill/internal/subsystem/policy"
)

var (
	// identifyingLabels are those that people use to say what a pod is, best first.
	identifyingLabels = []string{
		"k8s-app", "app.kubernetes.io/name", "app", "app.kubernetes.io/component", "component",
		"app.kubernetes.io/instance", "name", "role", "tier",
	}
	// passingLabels are parts of the keys of labels that change with each pod, run or release.
	passingLabels = []string{
		"hash", "generation", "revision", "version", "controller-uid", "job-name", "job-completion-index",
		"pod-name", "pod-index", "helm.sh/chart", "topology.kubernetes.io/",
	}
)

// selectors finds labels that pick out a workload, among all the pods that were seen.
type selectors struct {
	// pods is by namespace, then by key.
	pods map[string]map[string]*policy.Pod
	// found is by namespace, then by workload.
	found map[string]map[string]selector
}

type selector struct {
	labels    map[string]string
	ambiguous bool
}

func newSelectors() *selectors {
	return &selectors{pods: map[string]map[string]*policy.Pod{}, found: map[string]map[string]selector{}}
}

func (s *selectors) setPod(key string, pod *policy.Pod) {
	namespace, _, _ := strings.Cut(key, "/")
	if s.pods[namespace] == nil {
		s.pods[namespace] = map[string]*policy.Pod{}
	}
	if s.pods[namespace][key] = pod; pod == nil {
		delete(s.pods[namespace], key)
	}
	delete(s.found, namespace)
}

func (s *selectors) of(pod *policy.Pod) (labels map[string]string, ambiguous bool) {
	if s.found[pod.Namespace] == nil {
		s.found[pod.Namespace] = map[string]selector{}
	}
	found, known := s.found[pod.Namespace][workloadOf(pod)]
	if !known {
		found = findSelector(pod, s.pods[pod.Namespace])
		s.found[pod.Namespace][workloadOf(pod)] = found
	}
	return found.labels, found.ambiguous
}

// findSelector takes the best of the lasting labels that all of a workload's pods
// have, and then each next one that rules out some other pod.
func findSelector(pod *policy.Pod, neighbours map[string]*policy.Pod) selector {
	shared := slices.DeleteFunc(slices.Clone(pod.Labels), func(label policy.Label) bool {
		return slices.ContainsFunc(passingLabels, func(part string) bool { return strings.Contains(label.Key, part) })
	})
	var others []*policy.Pod
	for neighbour := range maps.Values(neighbours) {
		if workloadOf(neighbour) != workloadOf(pod) {
			others = append(others, neighbour)
		} else {
			shared = slices.DeleteFunc(shared, func(label policy.Label) bool { return !slices.Contains(neighbour.Labels, label) })
		}
	}
	rank := func(label policy.Label) uint { return uint(slices.Index(identifyingLabels, label.Key)) }
	slices.SortFunc(shared, func(a, b policy.Label) int { return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(a.Key, b.Key)) })

	found := selector{labels: map[string]string{}}
	for i, label := range shared {
		before := len(others)
		others = slices.DeleteFunc(others, func(other *policy.Pod) bool { return !slices.Contains(other.Labels, label) })
		if i == 0 || len(others) < before {
			found.labels[label.Key] = label.Value
		}
	}
	found.ambiguous = len(others) > 0 || len(shared) == 0
	return found
}
