package migrate

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
)

// api speaks JSON to the API server. The typed clientset would cost memory on
// every node, because this program is also the agent.
type api struct{ *rest.RESTClient }

func connect(config *rest.Config) (api, error) {
	config = dynamic.ConfigFor(config)
	config.UserAgent, config.QPS, config.Timeout = "twill", -1, time.Minute
	config.WarningHandler = rest.NoWarnings{}
	client, err := rest.UnversionedRESTClientFor(config)
	return api{client}, err
}

// get reads what is at a path. The query is pairs of a name and a value.
func get[T any](ctx context.Context, a api, path string, query ...string) (answer T, err error) {
	request := a.Get().AbsPath(path)
	for i := 0; i < len(query); i += 2 {
		request.Param(query[i], query[i+1])
	}
	result := request.Do(ctx)
	if err := result.Error(); err != nil {
		return answer, fmt.Errorf("reading %s: %w", path, err)
	}
	text, _ := result.Raw()
	err = json.Unmarshal(text, &answer)
	return answer, err
}

func list[T any](ctx context.Context, a api, path string, query ...string) ([]T, error) {
	answer, err := get[struct{ Items []T }](ctx, a, path, query...)
	return answer.Items, err
}

// apply makes an object, or brings it up to date.
func (a api) apply(ctx context.Context, object tree) error {
	err := a.Patch(types.ApplyPatchType).AbsPath(pathOf(object)).
		Param("fieldManager", "twill").Param("force", "true").Body(object.bytes()).Do(ctx).Error()
	if err != nil {
		return fmt.Errorf("writing %s: %w", describe(object), err)
	}
	return nil
}

// remove deletes what is at a path, if anything is.
func (a api) remove(ctx context.Context, path string) error {
	if err := a.Delete().AbsPath(path).Do(ctx).Error(); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("deleting %s: %w", path, err)
	}
	return nil
}

func pathOf(object tree) string {
	version, metadata := object.text("apiVersion"), object.at("metadata")
	resource, _ := meta.UnsafeGuessKindToResource(schema.FromAPIVersionAndKind(version, object.text("kind")))
	base := "/api/" + version
	if strings.Contains(version, "/") {
		base = "/apis/" + version
	}
	if namespace := metadata.text("namespace"); namespace != "" {
		base += "/namespaces/" + namespace
	}
	return path.Join(base, resource.Resource, metadata.name())
}

func describe(object tree) string {
	metadata := object.at("metadata")
	return object.text("kind") + " " + path.Join(metadata.text("namespace"), metadata.name())
}

type conditions []struct{ Type, Status string }

func (c conditions) ready() bool {
	for _, condition := range c {
		if condition.Type == "Ready" {
			return condition.Status == "True"
		}
	}
	return false
}

type node struct {
	Metadata metav1.ObjectMeta
	Status   struct {
		Conditions conditions
		NodeInfo   struct{ KernelVersion string }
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

// holdup says what the kubelet reports of a pod that is not ready.
func (p pod) holdup() string {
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

// lastWords returns the termination message of a pod that has ended.
func (p pod) lastWords() string {
	words := p.Status.Message
	for _, container := range p.Status.ContainerStatuses {
		if ended := container.State.Terminated; ended != nil {
			words += ended.Message
		}
	}
	return strings.TrimSpace(words)
}
