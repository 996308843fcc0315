package kubewatch

import (
	"context"
	"net/http"
	"path"
	"sync"

	"twill/internal/kubeapi"
)

const definitionsPath = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"

// runWhileDefined watches a custom resource's definition, and runs the mirror
// only while that is served. At other times the collection is empty.
func runWhileDefined[T any](ctx context.Context, client *kubeapi.Client, mirror kubeapi.Mirror[T]) {
	// The path is /apis/<group>/<version>/<plural>.
	groupPath, version, plural := path.Dir(path.Dir(mirror.Path)), path.Base(path.Dir(mirror.Path)), path.Base(mirror.Path)
	name := plural + "." + path.Base(groupPath)
	c := customWatch[T]{client: client, mirror: mirror, keys: map[string]bool{}}
	defer c.stopMirror()
	var definition *served
	kind := Kind[served]{
		Path: definitionsPath, FieldSelector: "metadata.name=" + name,
		Decode: func(object kubeapi.Object) *served { return decodeDefinition(object, version) },
	}
	kind.mirror(func(update kubeapi.Update[served]) {
		if next, changed := update.Changed[name]; changed {
			c.stopMirror()
			if definition = next; definition != nil {
				c.mirror.Path = path.Join(groupPath, definition.version, plural)
				c.startMirror(ctx)
			}
		}
		if definition == nil {
			// Under RBAC rules from before the kind was read, discovery still tells that it is absent.
			if kubeapi.StatusCode(update.Stale) == http.StatusForbidden {
				if _, err := client.Get(ctx, path.Dir(mirror.Path)); kubeapi.StatusCode(err) == http.StatusNotFound {
					update.Listed, update.Stale = true, nil
				}
			}
			c.publish(kubeapi.Update[T]{Listed: update.Listed, Stale: update.Stale}, update.Listed)
		}
	}).Run(ctx, client)
}

// served is a definition whose objects can be read, and the version to read them in.
type served struct{ uid, version string }

// decodeDefinition prefers one version. Without it any other will do, since all show the same objects.
func decodeDefinition(definition kubeapi.Object, preferred string) *served {
	const statusConditions, conditionType, conditionStatus = 1, 1, 2
	const specVersions, versionName, versionServed = 7, 1, 2
	established, chosen := false, ""
	for condition := range definition.Status().All(statusConditions) {
		established = established || condition.Is(conditionType, "Established") && condition.Is(conditionStatus, "True")
	}
	for version := range definition.Spec().All(specVersions) {
		if version.Int(versionServed) != 0 && chosen != preferred {
			chosen = version.Text(versionName)
		}
	}
	if !established || chosen == "" {
		return nil
	}
	return &served{definition.UID(), chosen}
}

// A customWatch joins the runs of a mirror into one series of updates. The
// mirror's goroutine owns it while that runs, and the definition's otherwise.
type customWatch[T any] struct {
	client  *kubeapi.Client
	mirror  kubeapi.Mirror[T]
	keys    map[string]bool
	listed  bool
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (c *customWatch[T]) startMirror(ctx context.Context) {
	ctx, c.cancel = context.WithCancel(ctx)
	mirror, listed := c.mirror, false
	mirror.Notify = func(update kubeapi.Update[T]) {
		first := update.Listed && !listed
		listed = update.Listed
		c.publish(update, first)
	}
	c.running.Go(func() { mirror.Run(ctx, c.client) })
}

func (c *customWatch[T]) stopMirror() {
	if c.cancel != nil {
		c.cancel()
		c.running.Wait()
	}
}

// publish passes an update on. If it is whole, the objects that it lacks are gone.
func (c *customWatch[T]) publish(update kubeapi.Update[T], whole bool) {
	if whole {
		if update.Changed == nil {
			update.Changed = map[string]*T{}
		}
		for key := range c.keys {
			if _, kept := update.Changed[key]; !kept {
				update.Changed[key] = nil
			}
		}
	}
	for key, value := range update.Changed {
		if c.keys[key] = true; value == nil {
			delete(c.keys, key)
		}
	}
	c.listed = c.listed || update.Listed
	update.Listed = c.listed
	c.mirror.Notify(update)
}
