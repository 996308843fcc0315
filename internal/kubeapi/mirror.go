package kubeapi

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"time"

	"twill/internal/backoff"
)

const (
	// A watch is renewed, with no list, after one to two watchLengths.
	watchLength = 5 * time.Minute
	// A watch that lasted this long counts as a success, however it ended.
	steadyWatch = time.Second

	// A server that restarts forgets its history, so that every agent must list
	// again. They spread their lists over a time that grows with the list.
	spreadPerObject = 25 * time.Millisecond
	longestSpread   = 2 * time.Minute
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
	// Notify is called, from Run's goroutine, with each piece of news.
	Notify func(Update[T])
	// Strict lists at once after any failure, and reports Stale until that list.
	// It is for a small collection whose reader must know when it may be behind.
	Strict bool
}

// An Update is news from a Mirror.
type Update[T any] struct {
	// Changed holds new values by Object.Key. A nil value is gone. A list comes
	// whole, in one Update, or not at all. The receiver may keep the map.
	Changed map[string]*T
	// Listed is true from the first complete list on.
	Listed bool
	// Stale says why the mirror may be behind the server, and is nil when it isn't.
	Stale error
	// Trouble is the old name of Stale.
	Trouble error
}

// Run follows the collection until ctx ends, retrying for ever.
func (m Mirror[T]) Run(ctx context.Context, client *Client) {
	f := follower[T]{Mirror: m, client: client, version: "0"}
	var pace backoff.Backoff
	for ctx.Err() == nil {
		began := time.Now()
		err := f.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		if f.watching && time.Since(began) >= steadyWatch {
			pace.Reset()
		}
		pause := pace.Next()
		if r, ok := errors.AsType[*statusError](err); ok {
			pause += min(r.retryAfter, time.Minute)
		}
		f.recover(err)
		backoff.Sleep(ctx, pause)
	}
}

type follower[T any] struct {
	Mirror[T]
	client *Client
	// values is nil until the first list.
	values map[string]*T
	// size counts the objects of the last list, the absent ones too.
	size int
	// version is the resource version to go on from, or empty if it was lost.
	version string
	// listAt is when a list is due, unless complete says that no event is missing.
	listAt   time.Time
	complete bool
	// watching says that the last attempt got as far as a watch.
	watching bool
	trouble  error
}

// follow lists if that is due, and then watches once.
func (f *follower[T]) follow(ctx context.Context) (err error) {
	f.watching = false
	length := watchLength + rand.N(watchLength)
	switch wait := time.Until(f.listAt); {
	case f.complete:
	case wait < time.Second:
		err = f.list(ctx)
	default:
		// Until its turn to list comes, the mirror still follows what happens from now on.
		length = wait
		if f.version == "" {
			f.version, err = f.client.currentVersion(ctx, f.Collection)
		}
	}
	if err != nil {
		return err
	}
	opened := func() {
		f.watching = true
		f.tell(nil, nil)
	}
	return f.client.watch(ctx, f.Collection, f.version, length, opened, f.observe)
}

// recover decides how to go on after an attempt that ended with err.
func (f *follower[T]) recover(err error) {
	switch code := StatusCode(err); {
	case err != nil && f.Strict:
		f.version, f.complete = "", false
		f.tell(nil, err)
	// The version is older than the server's history or, after a restore from
	// a backup, newer.
	case code == http.StatusGone, code == http.StatusGatewayTimeout && f.version != "0" && f.version != "":
		if f.complete {
			f.listAt = time.Now().Add(rand.N(min(time.Duration(f.size+1)*spreadPerObject, longestSpread)))
		}
		f.version, f.complete = "", false
	case err != nil:
		f.tell(nil, err)
	}
}

func (f *follower[T]) list(ctx context.Context) error {
	values, changed, size := make(map[string]*T, len(f.values)), map[string]*T{}, 0
	version, err := f.client.list(ctx, f.Collection, f.version, func(object Object) {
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
	f.values, f.size, f.version, f.complete, f.trouble = values, size, version, true, nil
	f.Notify(Update[T]{Changed: changed, Listed: true})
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
	f.tell(map[string]*T{key: value}, nil)
}

func (f *follower[T]) same(a, b *T) bool {
	return a == b || a != nil && b != nil && f.Equal(a, b)
}

// tell notifies, unless there is nothing to say.
func (f *follower[T]) tell(changed map[string]*T, trouble error) {
	if len(changed) > 0 || trouble != nil || f.trouble != nil {
		f.trouble = trouble
		f.Notify(Update[T]{Changed: changed, Listed: f.values != nil, Stale: trouble, Trouble: trouble})
	}
}
