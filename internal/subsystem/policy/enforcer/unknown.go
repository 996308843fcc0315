package enforcer

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"twill/internal/model"
	"twill/internal/subsystem/policy"
)

// pairHidden handles the ports that have no record and show no address, as under
// gVisor or KubeVirt when the runtime keeps no results. If only one pod can be
// behind the only such port, it fills the port in. Otherwise it returns the pods
// that are left without a port, and an error that names them.
func (n node) pairHidden(ports []model.Endpoint, all []model.Endpoint, portless []*policy.Pod) ([]*policy.Pod, error) {
	var hidden []int
	var names []string
	for i, port := range all {
		if !port.Recorded && !port.Cached && len(port.Addresses) == 0 {
			hidden, names = append(hidden, i), append(names, port.PortName)
		}
	}
	if len(hidden) == 0 {
		return nil, nil
	}
	pods := slices.DeleteFunc(slices.Clone(portless), func(pod *policy.Pod) bool { return pod.Node != n.name || pod.Terminating })
	switch {
	case len(pods) == 0:
		return nil, nil
	// DEL removes the address file, so the pod has not just left.
	case len(pods) == 1 && len(hidden) == 1 && delegateOf(pods[0].Addresses).IsBridge():
		port := &ports[hidden[0]]
		port.Cached, port.Pod = true, model.Pod(pods[0].PodID)
		port.Addresses = slices.DeleteFunc(slices.Clone(pods[0].Addresses), func(addr netip.Addr) bool { return !n.isLocal(addr) })
		return nil, nil
	}
	return pods, fmt.Errorf("cannot tell which pod is behind %s, so policy isolates %s; restart those pods, and twill's plugin will record them",
		strings.Join(names, ", "), strings.Trim(fmt.Sprint(pods), "[]"))
}
