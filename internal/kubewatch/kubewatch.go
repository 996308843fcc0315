// Package kubewatch shares watches on the API server among subsystems. A watch
// runs from its first subscription to its last, so an unused kind costs nothing.
package kubewatch

import (
	"context"
	"maps"
	"reflect"
	"sync"

	"twill/internal/kubeapi"
)

// A Hub owns the watches on one API server.
type Hub struct {
	client *kubeapi.Client

	mu sync.Mutex
	// watches holds a *watch[T] for each *Kind[T] that has subscribers.
	watches map[any]any
}

// New returns a hub. It sends nothing until the first subscription.
func New(client *kubeapi.Client) *Hub { return &Hub{client: client, watches: map[any]any{}} }

// Client returns the hub's client, for single requests.
func (h *Hub) Client() *kubeapi.Client { return h.client }

// A Kind says what to watch, and what to keep of each object. Declare it once,
// as a package variable: subscribers share a watch only through the same Kind.
type Kind[T any] struct {
	// Path is such as /api/v1/pods.
	Path string
	// FieldSelector, if set, narrows the watch on the server.
	FieldSelector string
	// Custom marks a custom resource, which is read as JSON. While the cluster
	// lacks its definition, it is listed and empty.
	Custom bool
	// Decode and Equal are as in kubeapi.Mirror. Equal defaults to reflect.DeepEqual.
	Decode func(kubeapi.Object) *T
	Equal  func(a, b *T) bool
}

func (k *Kind[T]) mirror(notify func(kubeapi.Update[T])) kubeapi.Mirror[T] {
	mirror := kubeapi.Mirror[T]{
		Collection: kubeapi.Collection{Path: k.Path, FieldSelector: k.FieldSelector, Custom: k.Custom},
		Decode:     k.Decode, Equal: k.Equal, Notify: notify,
	}
	if k.Equal == nil {
		mirror.Equal = func(a, b *T) bool { return reflect.DeepEqual(a, b) }
	}
	return mirror
}

// A watch is the shared state of one Kind. The hub's mutex guards it.
type watch[T any] struct {
	stop context.CancelFunc
	// state has every object in Changed. It is what a new subscriber starts from.
	state       kubeapi.Update[T]
	subscribers map[*Subscription[T]]bool
}

// A Subscription gathers the changes to a Kind. Its methods never block.
type Subscription[T any] struct {
	hub     *Hub
	kind    *Kind[T]
	watch   *watch[T]
	wake    func()
	pending kubeapi.Update[T]
}

// Subscribe starts the kind's watch, unless it is running. wake is called
// whenever Take has something new, and must not block. The first Take has every
// object that is known so far.
func (k *Kind[T]) Subscribe(hub *Hub, wake func()) *Subscription[T] {
	hub.mu.Lock()
	w, running := hub.watches[k].(*watch[T])
	if !running {
		w = k.start(hub)
		hub.watches[k] = w
	}
	s := &Subscription[T]{hub: hub, kind: k, watch: w, wake: wake, pending: w.state}
	s.pending.Changed = maps.Clone(w.state.Changed)
	w.subscribers[s] = true
	hub.mu.Unlock()
	if running {
		wake()
	}
	return s
}

func (k *Kind[T]) start(hub *Hub) *watch[T] {
	ctx, stop := context.WithCancel(context.Background())
	w := &watch[T]{stop: stop, subscribers: map[*Subscription[T]]bool{}}
	mirror := k.mirror(func(update kubeapi.Update[T]) {
		hub.mu.Lock()
		wakes := w.publish(update)
		hub.mu.Unlock()
		for _, wake := range wakes {
			wake()
		}
	})
	if k.Custom {
		go runWhileDefined(ctx, hub.client, mirror)
	} else {
		go mirror.Run(ctx, hub.client)
	}
	return w
}

// publish hands an update to every subscriber, and returns their wake functions.
func (w *watch[T]) publish(update kubeapi.Update[T]) (wakes []func()) {
	merge(&w.state, update)
	for key, value := range update.Changed {
		if value == nil {
			delete(w.state.Changed, key)
		}
	}
	for s := range w.subscribers {
		merge(&s.pending, update)
		wakes = append(wakes, s.wake)
	}
	return wakes
}

func merge[T any](into *kubeapi.Update[T], update kubeapi.Update[T]) {
	into.Listed, into.Stale = update.Listed, update.Stale
	if into.Changed == nil && len(update.Changed) > 0 {
		into.Changed = make(map[string]*T, len(update.Changed))
	}
	maps.Copy(into.Changed, update.Changed)
}

// Take returns the watch's state, and the objects changed since the last call.
// The map is the caller's. The values are shared, and must not be changed.
func (s *Subscription[T]) Take() kubeapi.Update[T] {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	taken := s.pending
	s.pending.Changed = nil
	return taken
}

// Close ends the subscription, and the watch if it was the last.
func (s *Subscription[T]) Close() {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	if !s.watch.subscribers[s] {
		return
	}
	if delete(s.watch.subscribers, s); len(s.watch.subscribers) == 0 {
		s.watch.stop()
		delete(s.hub.watches, s.kind)
	}
}
