package stores

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"twill/internal/kubeapi"
	"twill/internal/kubewatch"
	"twill/internal/lab"
)

var podCIDRs = &kubewatch.Kind[string]{Path: "/api/v1/nodes", Decode: func(node kubeapi.Object) *string { return new(node.Spec().Text(1)) }}

// hub returns a hub that goes through the relay, and whose requests are counted.
func (c *kubeCluster) hub(observe ...func(*http.Request)) *kubewatch.Hub {
	server := rest.CopyConfig(c.API.Config)
	server.Host, server.Dial = c.API.URL, c.Outside.DialContext
	server.WrapTransport = func(next http.RoundTripper) http.RoundTripper {
		return transportFunc(func(r *http.Request) (*http.Response, error) {
			for _, f := range observe {
				f(r)
			}
			return c.count(next).RoundTrip(r)
		})
	}
	client, err := kubeapi.New(server)
	must(c.t, err)
	return kubewatch.New(client)
}

// A subscriber adds up what it takes.
type subscriber struct {
	*kubewatch.Subscription[string]
	t      *testing.T
	values map[string]string
}

func subscribe(t *testing.T, hub *kubewatch.Hub, kind *kubewatch.Kind[string]) *subscriber {
	s := &subscriber{kind.Subscribe(hub, func() {}), t, map[string]string{}}
	t.Cleanup(s.Close)
	return s
}

func (s *subscriber) take() kubeapi.Update[string] {
	update := s.Take()
	for key, value := range update.Changed {
		if delete(s.values, key); value != nil {
			s.values[key] = *value
		}
	}
	return update
}

// awaitFresh waits until the subscriber has these values, and is told that they are fresh.
func (s *subscriber) awaitFresh(want map[string]string) {
	s.t.Helper()
	lab.Eventually(s.t, func() error {
		if update := s.take(); !update.Listed || update.Stale != nil || !maps.Equal(s.values, want) {
			return fmt.Errorf("has %v (listed: %t, stale: %s), want %v", s.values, update.Listed, fmt.Sprint(update.Stale), want)
		}
		return nil
	})
}

func TestSubscribersShareAWatchThatEndsWithTheLast(t *testing.T) {
	c := newKubeCluster(t)
	c.createPeer("a", 2)
	watches := make(chan *http.Request, 10)
	hub := c.hub(func(r *http.Request) {
		if r.URL.Query().Has("watch") {
			watches <- r
		}
	})
	first := subscribe(t, hub, podCIDRs)
	first.awaitFresh(map[string]string{"a": "10.244.2.0/24"})
	watch := (<-watches).Context()
	second := subscribe(t, hub, podCIDRs)
	expect(t, "objects in a late subscriber's first update", len(second.take().Changed), 1)

	first.Close()
	c.createPeer("b", 3)
	c.remove("a")
	second.awaitFresh(map[string]string{"b": "10.244.3.0/24"})
	expect(t, "watches", c.watches.Load(), 1)
	expect(t, "the watch with one subscriber", watch.Err(), nil)
	second.Close()
	expect(t, "the watch has ended with the last", watch.Err() != nil, true)
	subscribe(t, hub, podCIDRs).awaitFresh(map[string]string{"b": "10.244.3.0/24"})
}

func TestAnUndefinedCustomResourceNeedsNoRights(t *testing.T) {
	c := newKubeCluster(t)
	hub := c.hub(func(r *http.Request) { r.Header.Set("Impersonate-User", "nobody") })
	subscribe(t, hub, &kubewatch.Kind[string]{Path: "/apis/example.com/v1/gadgets", Custom: true}).awaitFresh(nil)
}

func TestACustomResourceMayComeAndGo(t *testing.T) {
	const (
		widgets     = "/apis/example.com/v1/widgets"
		definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
		definition  = `{"metadata": {"name": "widgets.example.com"}, "spec": {"group": "example.com", "scope": "Cluster",
			"names": {"plural": "widgets", "kind": "Widget"}, "versions": [{"name": "v1", "served": true, "storage": true,
			"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`
	)
	c := newKubeCluster(t)
	admin := c.Kube.RESTClient()
	create := func(path, object string) {
		t.Helper()
		lab.Eventually(t, func() error { return admin.Post().AbsPath(path).Body([]byte(object)).Do(t.Context()).Error() })
	}
	asked := make(chan string, 1000)
	colours := subscribe(t, c.hub(func(r *http.Request) { asked <- r.URL.Path }), &kubewatch.Kind[string]{
		Path: widgets, Custom: true,
		Decode: func(object kubeapi.Object) *string {
			var widget struct{ Colour string }
			_ = json.Unmarshal(object.JSON, &widget) // The test then misses the colour.
			return &widget.Colour
		},
	})
	colours.awaitFresh(nil)
	for len(asked) > 0 {
		if path := <-asked; strings.HasPrefix(path, widgets) {
			t.Errorf("asked for %s, which is not defined", path)
		}
	}
	for _, name := range []string{"first", "second"} {
		create(definitions, definition)
		create(widgets, `{"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "`+name+`"}, "colour": "red"}`)
		colours.awaitFresh(map[string]string{name: "red"})
		must(t, admin.Patch("application/merge-patch+json").AbsPath(widgets, name).Body([]byte(`{"colour": "blue"}`)).Do(t.Context()).Error())
		colours.awaitFresh(map[string]string{name: "blue"})
		must(t, admin.Delete().AbsPath(definitions, "widgets.example.com").Do(t.Context()).Error())
		colours.awaitFresh(nil)
	}
}
