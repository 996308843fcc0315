package migrate

import (
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

type condition struct{ Type, Status, Message string }

type conditions []condition

func (c conditions) find(kind string) condition {
	for _, condition := range c {
		if condition.Type == kind {
			return condition
		}
	}
	return condition{}
}

func (c conditions) ready() bool { return c.find("Ready").Status == "True" }

type node struct {
	Metadata metav1.ObjectMeta
	Spec     struct {
		PodCIDRs   []string
		ProviderID string
	}
	Status struct {
		Conditions conditions
		NodeInfo   struct{ KernelVersion, KubeletVersion, OSImage string }
	}
}

type daemonSet struct {
	Metadata metav1.ObjectMeta
	Status   struct {
		ObservedGeneration     int64
		DesiredNumberScheduled int
	}
}

type pod struct {
	Metadata metav1.ObjectMeta
	Spec     tree
	Status   struct {
		Phase, Message                           string
		Conditions                               conditions
		PodIPs                                   []struct{ IP string }
		InitContainerStatuses, ContainerStatuses []struct {
			Name  string
			State struct {
				Waiting, Terminated *struct{ Reason, Message string }
			}
		}
	}
}

func (p pod) node() string { return p.Spec.text("nodeName") }

func (p pod) ready() bool { return p.Metadata.DeletionTimestamp == nil && p.Status.Conditions.ready() }

// notReadyReason says what the kubelet reports of a pod that is not ready.
func (p pod) notReadyReason() string {
	reason := "is not ready"
	for _, container := range append(p.Status.InitContainerStatuses, p.Status.ContainerStatuses...) {
		if waiting := container.State.Waiting; waiting != nil {
			reason = strings.TrimSpace("waits with " + waiting.Reason + " " + waiting.Message)
			break
		}
	}
	if p.Status.Phase == "Pending" && len(p.Status.InitContainerStatuses) == 0 { // Nothing has run, so there is no log.
		return fmt.Sprintf("the pod %s %s", p.Metadata.Name, reason)
	}
	return fmt.Sprintf("the pod %s %s; see `kubectl -n %s logs --all-containers %[1]s`", p.Metadata.Name, reason, p.Metadata.Namespace)
}

// terminationMessage returns the termination message of a pod that has ended.
func (p pod) terminationMessage() string {
	words := p.Status.Message
	for _, container := range p.Status.ContainerStatuses {
		if ended := container.State.Terminated; ended != nil {
			words += ended.Message
		}
	}
	return strings.TrimSpace(words)
}
