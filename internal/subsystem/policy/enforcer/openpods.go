package enforcer

import (
	"net/netip"
	"path/filepath"
	"reflect"
	"slices"

	"twill/internal/atomicfile"
	"twill/internal/model"
	"twill/internal/smallfile"
	"twill/internal/subsystem/policy"
)

// openPodsFile is in the state folder.
const openPodsFile = "policy-open-pods.json"

// An openPod is one that no policy selected when the node last knew. An agent that
// finds neither rules nor the API server leaves it open, as the rules would have.
type openPod struct {
	Pod policy.PodID `json:"pod"`
	// Port and MAC end with the pod's sandbox, so nothing is open after a reboot.
	Port      string       `json:"port"`
	MAC       [6]byte      `json:"mac"`
	Addresses []netip.Addr `json:"addresses"`
}

// saveOpenPods writes those of the plan, if they are new.
func (e *enforcer) saveOpenPods() error {
	if e.plan == e.savedPlan {
		return nil
	}
	open := []openPod{}
	for _, endpoint := range e.plan.Endpoints {
		if endpoint.Identified != nil && len(endpoint.Policies[policy.Ingress])+len(endpoint.Policies[policy.Egress]) == 0 {
			open = append(open, openPod{endpoint.Pod, endpoint.PortName, endpoint.MAC, endpoint.Addresses})
		}
	}
	if !reflect.DeepEqual(open, e.openPods) {
		if err := atomicfile.WriteJSONUnsynced(filepath.Join(e.StateDir, openPodsFile), open); err != nil {
			return err
		}
	}
	e.openPods, e.savedPlan = open, e.plan
	return nil
}

// loadOpenPods returns a cluster with no policies, and only the saved pods that are still there.
func (e *enforcer) loadOpenPods(ports []model.Endpoint) *policy.Cluster {
	cluster := policy.NewCluster()
	saved, _, _ := smallfile.ReadJSON[[]openPod](filepath.Join(e.StateDir, openPodsFile)) // Without it no pod is open.
	for _, open := range saved {
		if slices.ContainsFunc(ports, func(p model.Endpoint) bool { return p.PortName == open.Port && p.MAC == open.MAC }) {
			cluster.SetPod(open.Pod.Namespace, open.Pod.Name, &policy.Pod{PodID: open.Pod, Node: e.node.name, Addresses: open.Addresses})
		}
	}
	return cluster
}
