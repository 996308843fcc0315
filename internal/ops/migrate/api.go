package migrate

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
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

// applyAll writes objects, and removeAll deletes them, last first.
func (a api) applyAll(ctx context.Context, objects []tree) error {
	for _, object := range objects {
		if err := a.apply(ctx, object); err != nil {
			return err
		}
	}
	return nil
}

func (a api) removeAll(ctx context.Context, objects []tree) error {
	for _, object := range slices.Backward(objects) {
		if err := a.remove(ctx, pathOf(object)); err != nil {
			return err
		}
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

func describeAll(objects []tree) string {
	names := make([]string, len(objects))
	for i, object := range objects {
		names[i] = describe(object)
	}
	return strings.Join(names, ", ")
}
