package kubeapi

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/util/resourceversion"

	"twill/internal/backoff"
)

const (
	// A watch is renewed, with no list, after one to two watchLengths.
	watchLength = 5 * time.Minute
	// A watch that lasted this long has replayed a short gap, and counts as a success.
	steadyWatch = time.Second
	// After an outage longer than this, the server may hold another history under
	// the same versions, as after a restore of etcd. Only a list can tell.
	resumeWindow = time.Second
	// longestPause bounds how long the server's return goes unnoticed.
	longestPause  = 2 * time.Second
	longestSpread = 2 * time.Minute
	// cacheAfter is how long a Mirror with AcceptCached waits for a consistent read.
	cacheAfter = 3 * time.Second
)

// ErrRelisting is an Update's Stale while the server answers again, and the
// mirror waits for its turn to list.
var ErrRelisting = errors.New("changes on the API server may have been missed; listing again")

var (
	errStandstill = errors.New("the watch's version stands still")
	errCacheAhead = errors.New("the API server's cache is ahead of etcd, as after a restore of etcd, so its watches miss changes; restart every API server")
)

// A Mirror follows a collection, and keeps of each object only a T.
type Mirror[T any] struct {
	Collection
	// Decode copies what matters out of an object. With nil, the object counts
	// as absent. The value must never change afterwards.
	Decode func(Object) *T
	// Equal reports whether two values say the same. An event that leaves an
	// object's value equal is dropped.
	Equal func(a, b *T) bool
	// Notify is called, from Run's goroutine, with each update.
	Notify func(Update[T])
	// AcceptCached takes a first list from the cache of a server that has lost
	// etcd. It comes as Stale.
	AcceptCached bool
	// Spread gives the time over which agents spread their lists of so many
	// objects after an outage. It defaults to PromptSpread.
	Spread func(objects int) time.Duration
}

// PromptSpread is a second at 5,000 objects. It grows as their square, like the
// server's work, since a cluster with more objects also has more agents.
func PromptSpread(objects int) time.Duration {
	return time.Duration(objects) * time.Duration(objects) * (time.Second / (5000 * 5000))
}

// An Update is a change in a Mirror.
type Update[T any] struct {
	// Changed holds new values by Object.Key. A nil value is gone. A list comes
	// whole, in one Update, or not at all. The receiver may keep the map.
	Changed map[string]*T
	// Listed is true from the first complete list on.
	Listed bool
	// Stale says why the mirror may have missed a change. If it is nil and Listed
	// is true, the values come from a consistent read and an unbroken watch.
	Stale error
}

// Run follows the collection until ctx ends, retrying for ever.
func (m Mirror[T]) Run(ctx context.Context, client *Client) {
	if m.Spread == nil {
		m.Spread = PromptSpread
	}
	f := follower[T]{Mirror: m, client: client, pace: backoff.Backoff{Max: longestPause}}
	for {
		err := f.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		pause := f.pace.Next()
		if r, ok := errors.AsType[*statusError](err); ok {
			pause = max(pause, min(r.retryAfter, time.Minute))
		}
		if err != nil {
			f.fail(err)
		}
		backoff.Sleep(ctx, pause)
	}
}

type follower[T any] struct {
	Mirror[T]
	client *Client
	pace   backoff.Backoff
	// values is nil until the first list.
	values map[string]*T
	// size counts the objects of the last list, the absent ones too.
	size int
	// version is the resource version to go on from, or empty if it was lost.
	version string
	// complete says that no event up to version is missing. Otherwise a list is due at listAt.
	complete bool
	listAt   time.Time
	// failedAt is when the current outage began, if there is one.
	failedAt time.Time
	stale    error
}

// follow lists if that is due, and then watches once.
func (f *follower[T]) follow(ctx context.Context) error {
	if err := f.checkHistory(ctx); err != nil {
		return err
	}
	length := watchLength + rand.N(watchLength)
	switch wait := time.Until(f.listAt); {
	case !f.complete && wait < time.Second:
		backoff.Sleep(ctx, wait)
		if err := f.list(ctx, nil); err != nil {
			return err
		}
	case !f.complete:
		// Until its turn to list comes, the mirror still follows what happens.
		length = wait
		f.notify(nil, ErrRelisting)
	case f.stale != nil:
		// The server says nothing when a replay is over, so a short watch stands for it.
		length = steadyWatch
	}
	var opened time.Time
	watching, end := context.WithCancelCause(ctx)
	defer end(nil)
	err := f.client.watch(watching, f.Collection, f.version, length, func() { opened = time.Now() }, func(event string, object Object) {
		// The server sends a bookmark each minute. Its version stands still if the server has
		// lost etcd, or etcd was restored, and the next watch's checkHistory finds out.
		if event == "BOOKMARK" && object.resourceVersion() == f.version && time.Since(opened) > steadyWatch {
			end(errStandstill)
		}
		f.observe(event, object)
	})
	if errors.Is(context.Cause(watching), errStandstill) {
		err = nil
	}
	if !opened.IsZero() && time.Since(opened) >= steadyWatch {
		f.pace.Reset()
	}
	if err == nil && f.complete {
		f.notify(nil, nil)
	}
	return err
}

// checkHistory asks for the newest version, which only a server with etcd can
// give, and schedules a list unless the watch can safely resume. A watch from a
// version that lies ahead would be accepted, and stay silent.
func (f *follower[T]) checkHistory(ctx context.Context) error {
	timeout, useCache := requestTimeout, f.AcceptCached && f.values == nil
	if useCache {
		timeout = cacheAfter
	}
	current, err := f.client.currentVersion(ctx, f.Collection, timeout)
	if err != nil {
		if useCache {
			_ = f.list(ctx, err) // The first error is the cause.
		}
		return err
	}
	order, err := resourceversion.CompareResourceVersion(f.version, current)
	lost := err != nil || order > 0
	if err == nil && lost {
		if err := f.checkCache(ctx); err != nil {
			return err
		}
	}
	if lost {
		f.version = current
	}
	if f.complete && (lost || !f.failedAt.IsZero() && time.Since(f.failedAt) > resumeWindow) {
		f.complete, f.listAt = false, time.Now().Add(rand.N(min(f.Spread(f.size), longestSpread)+1))
		f.notify(nil, ErrRelisting)
	}
	f.failedAt = time.Time{}
	return nil
}

// checkCache fails if the server that has etcd's older history has kept its cache of the
// newer one. A watch would replay the changes that were undone.
func (f *follower[T]) checkCache(ctx context.Context) error {
	cached, err := f.client.cachedVersion(ctx, f.Collection)
	if err != nil {
		return err
	}
	current, err := f.client.currentVersion(ctx, f.Collection, requestTimeout)
	if order, invalid := resourceversion.CompareResourceVersion(cached, current); invalid == nil && order > 0 {
		return errCacheAhead
	}
	return err
}

func (f *follower[T]) fail(err error) {
	if f.failedAt.IsZero() {
		f.failedAt = time.Now()
	}
	if StatusCode(err) == http.StatusGone { // The version is older than the server's history.
		f.version, err = "", ErrRelisting
	}
	f.notify(nil, err)
}

// list replaces the values with the newest or, given why that cannot be had,
// with those of the server's cache.
func (f *follower[T]) list(ctx context.Context, stale error) error {
	values, changed, size := make(map[string]*T, len(f.values)), map[string]*T{}, 0
	version, err := f.client.list(ctx, f.Collection, stale != nil, func(object Object) {
		size++
		key, value := object.Key(), f.Decode(object)
		if old := f.values[key]; f.same(old, value) {
			value = old
		} else {
			changed[key] = value
		}
		if value != nil {
			values[key] = value
		}
	})
	if err != nil {
		return err
	}
	for key := range f.values {
		if values[key] == nil {
			changed[key] = nil
		}
	}
	f.values, f.size, f.version, f.complete, f.stale = values, size, version, stale == nil, stale
	f.Notify(Update[T]{Changed: changed, Listed: true, Stale: stale})
	return nil
}

func (f *follower[T]) observe(event string, object Object) {
	f.version = object.resourceVersion()
	var value *T
	switch event {
	case "ADDED", "MODIFIED":
		value = f.Decode(object)
	case "DELETED":
	default: // A bookmark only moves the version on.
		return
	}
	key := object.Key()
	if f.same(f.values[key], value) {
		return
	}
	if f.values[key] = value; value == nil {
		delete(f.values, key)
	}
	f.notify(map[string]*T{key: value}, f.stale)
}

func (f *follower[T]) same(a, b *T) bool {
	return a == b || a != nil && b != nil && f.Equal(a, b)
}

// notify calls Notify, unless nothing has changed.
func (f *follower[T]) notify(changed map[string]*T, stale error) {
	if len(changed) > 0 || !errors.Is(stale, f.stale) {
		f.stale = stale
		f.Notify(Update[T]{Changed: changed, Listed: f.values != nil, Stale: stale})
	}
}
