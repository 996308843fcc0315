package kubeapi

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A script plays the API server, one request at a time, on a simulated clock.
// The stores' tests run the same code against the real one.
type script struct {
	t        *testing.T
	requests chan *exchange
	updates  chan Update[string]
}

type exchange struct {
	query  url.Values
	length time.Duration
	status chan int
	*io.PipeWriter
}

func (s *script) RoundTrip(r *http.Request) (*http.Response, error) {
	body, writer := io.Pipe()
	context.AfterFunc(r.Context(), func() { writer.CloseWithError(r.Context().Err()) })
	e := &exchange{query: r.URL.Query(), status: make(chan int), PipeWriter: writer}
	s.requests <- e
	select {
	case code := <-e.status:
		response := &http.Response{StatusCode: code, Body: body, Header: http.Header{}}
		if code == http.StatusTooManyRequests {
			response.Header.Set("Retry-After", "30")
		}
		return response, nil
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
}

// play mirrors each Node's podCIDR.
func play(t *testing.T, scene func(*script)) { playMirror(t, Mirror[string]{}, scene) }

func playMirror(t *testing.T, options Mirror[string], scene func(*script)) {
	synctest.Test(t, func(t *testing.T) {
		s := &script{t: t, requests: make(chan *exchange, 1), updates: make(chan Update[string], 16)}
		go Mirror[string]{
			Collection:   Collection{Path: "/api/v1/nodes"},
			Decode:       func(o Object) *string { return new(o.Spec().Text(1)) },
			Equal:        func(a, b *string) bool { return *a == *b },
			AcceptCached: options.AcceptCached,
			Spread:       options.Spread,
			Notify:       func(u Update[string]) { s.updates <- u },
		}.Run(t.Context(), &Client{http: &http.Client{Transport: s}, server: &url.URL{Scheme: "https", Host: "api.invalid"}})
		scene(s)
	})
}

// answer waits for the next request, which must have this query.
func (s *script) answer(query string, code int) *exchange {
	s.t.Helper()
	e := <-s.requests
	e.length, _ = time.ParseDuration(e.query.Get("timeoutSeconds") + "s") // Only a watch has one.
	e.query.Del("timeoutSeconds")
	e.query.Del("allowWatchBookmarks")
	if got := e.query.Encode(); got != query {
		s.t.Fatalf("the request is %s, want %s", got, query)
	}
	e.status <- code
	return e
}

func (s *script) watch(version string) *exchange {
	s.t.Helper()
	return s.answer("resourceVersion="+version+"&watch=true", http.StatusOK)
}

func (e *exchange) send(wire []byte) *exchange {
	_, _ = e.Write(wire) // What the mirror does next shows whether it read this.
	return e
}

func (e *exchange) end() { _ = e.Close() }

// expect checks all that was notified since the last call.
func (s *script) expect(want string) {
	s.t.Helper()
	synctest.Wait()
	var got []string
	for len(s.updates) > 0 {
		update := <-s.updates
		for key, value := range update.Changed {
			if value == nil {
				value = new("gone")
			}
			got = append(got, key+"="+*value)
		}
		if update.Stale != nil {
			got = append(got, "stale")
		} else if len(update.Changed) == 0 {
			got = append(got, "fresh")
		}
	}
	if slices.Sort(got); strings.Join(slices.Compact(got), " ") != want {
		s.t.Fatalf("notified %q, want %q", got, want)
	}
}

func nodeAt(version, pair string) *corev1.Node {
	name, cidr, _ := strings.Cut(pair, "=")
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: version}, Spec: corev1.NodeSpec{PodCIDR: cidr}}
}

func nodeList(version, continuation string, pairs ...string) []byte {
	list := &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: version, Continue: continuation}}
	for _, pair := range pairs {
		list.Items = append(list.Items, *nodeAt("1", pair))
	}
	return encode(list)
}

const wholeList = "limit=500"

var tooOld = encodeEvent("ERROR", &metav1.Status{Code: http.StatusGone})

// at answers the question for the newest version.
func (s *script) at(version string) *script {
	s.t.Helper()
	s.answer("limit=1", http.StatusOK).send(nodeList(version, "more")).end()
	return s
}

// cachedAt answers the question for the cache's version.
func (s *script) cachedAt(version string) *script {
	s.t.Helper()
	s.answer("fieldSelector=metadata.name%3D-&resourceVersion=0", http.StatusOK).send(nodeList(version, "")).end()
	return s
}

func (s *script) list(version string, pairs ...string) {
	s.t.Helper()
	s.at(version).answer(wholeList, http.StatusOK).send(nodeList(version, "", pairs...)).end()
}

func TestAListCountsOnlyOnceItIsWhole(t *testing.T) {
	play(t, func(s *script) {
		wire := nodeList("5", "", "a=1", "b=2")
		s.at("5").answer(wholeList, http.StatusOK).send(wire[:len(wire)-10]).end()
		s.expect("stale")
		s.at("5").answer(wholeList, http.StatusOK).send(nodeList("5", "more", "a=1")).end()
		s.expect("")
		s.answer("continue=more&limit=500", http.StatusOK).send(nodeList("5", "", "b=2")).end()
		s.expect("a=1 b=2")
	})
}

func TestAWatchResumesWithoutAList(t *testing.T) {
	play(t, func(s *script) {
		s.list("5", "a=1")
		s.expect("a=1")
		watch := s.watch("5").send(encodeEvent("MODIFIED", nodeAt("6", "a=1")))
		watch.send(encodeEvent("BOOKMARK", nodeAt("9", ""))).end()
		s.expect("")

		s.at("12").watch("9").CloseWithError(io.ErrUnexpectedEOF)
		s.expect("stale")
		watch = s.at("12").watch("9").send(encodeEvent("DELETED", nodeAt("10", "a=1")))
		s.expect("a=gone stale")
		if watch.end(); watch.length != steadyWatch {
			s.t.Errorf("it stays stale for %s", watch.length)
		}
		s.expect("fresh")

		// This watch stays open, and never says another word.
		s.at("12").watch("10")
		s.at("12")
		s.expect("stale")
	})
}

func TestAMirrorIsStaleUntilItHasListedAgain(t *testing.T) {
	for name, outage := range map[string]func(s *script, watch *exchange) (version string){
		"the history is lost": func(_ *script, watch *exchange) string { watch.send(tooOld); return "20" },
		"versions go back": func(s *script, watch *exchange) string {
			watch.end()
			s.at("3").cachedAt("3")
			return "3"
		},
		"versions go back, but not the cache's": func(s *script, watch *exchange) string {
			time.Sleep(time.Minute)
			watch.send(encodeEvent("BOOKMARK", nodeAt("5", "")))
			s.at("3").cachedAt("5").at("3").expect("stale")
			time.Sleep(longestPause)
			s.at("3").cachedAt("3")
			return "3"
		},
		"the server was away": func(s *script, watch *exchange) string {
			watch.end()
			s.answer("limit=1", http.StatusTooManyRequests).end()
			refused := time.Now()
			if s.requests <- <-s.requests; time.Since(refused) < 30*time.Second {
				s.t.Errorf("came back after %s, though told to wait 30s", time.Since(refused))
			}
			return "20"
		},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				s.list("5", "a=1", "b=2", "c=3")
				s.expect("a=1 b=2 c=3")
				version := outage(s, s.watch("5"))
				list := s.at(version).answer(wholeList, http.StatusOK)
				s.expect("stale")
				list.send(nodeList(version, "", "a=1", "b=9")).end()
				s.expect("b=9 c=gone")
				s.watch(version)
			})
		})
	}
}

func TestABookmarkThatStandsStillHasTheServerChecked(t *testing.T) {
	play(t, func(s *script) {
		s.list("5", "a=1")
		s.expect("a=1")
		watch := s.watch("5")
		time.Sleep(time.Minute)
		watch.send(encodeEvent("BOOKMARK", nodeAt("9", "")))
		if time.Sleep(time.Minute); len(s.requests) > 0 {
			t.Error("a bookmark that moved on ended the watch")
		}
		watch.send(encodeEvent("BOOKMARK", nodeAt("9", "")))
		watch = s.at("12").watch("9")
		s.expect("")

		time.Sleep(time.Minute)
		watch.send(encodeEvent("BOOKMARK", nodeAt("9", "")))
		<-s.requests // Without etcd, no answer comes.
		time.Sleep(requestTimeout)
		s.expect("stale")
	})
}

func TestAListFromTheCacheIsStale(t *testing.T) {
	playMirror(t, Mirror[string]{AcceptCached: true}, func(s *script) {
		<-s.requests // Without etcd, no answer comes.
		s.answer("limit=500&resourceVersion=0", http.StatusOK).send(nodeList("5", "", "a=1")).end()
		s.expect("a=1 stale")
		s.list("6", "a=1")
		s.expect("fresh")
	})
}

// manyNodes returns a list at version 5.
func manyNodes(count int) []byte {
	var pairs []string
	for i := range count {
		pairs = append(pairs, fmt.Sprint(i, "=1"))
	}
	return nodeList("5", "", pairs...)
}

func TestAListFollowsTheServersReturnPromptly(t *testing.T) {
	wire := manyNodes(4800)
	for range 10 {
		play(t, func(s *script) {
			s.at("5").answer(wholeList, http.StatusOK).send(wire).end()
			s.watch("5").end()
			for range 10 {
				s.answer("limit=1", http.StatusServiceUnavailable).end()
			}
			back := time.Now()
			if s.at("20").answer(wholeList, http.StatusOK); time.Since(back) > 3*time.Second {
				t.Errorf("listed %s after the server was back", time.Since(back))
			}
		})
	}
}

func TestAMirrorFollowsChangesWhileItWaitsToList(t *testing.T) {
	playMirror(t, Mirror[string]{Spread: func(int) time.Duration { return time.Hour }}, func(s *script) {
		s.list("5", "a=1")
		s.expect("a=1")
		s.watch("5").send(tooOld)
		// Once in 120 times, its turn comes within a second.
		for s.at("20"); ; s.at("20") {
			next := <-s.requests
			if s.requests <- next; next.query.Has("watch") {
				break
			}
			s.answer(wholeList, http.StatusOK).send(nodeList("5", "", "a=1")).end()
			s.watch("5").send(tooOld)
		}
		watch := s.watch("20").send(encodeEvent("ADDED", nodeAt("21", "new=1")))
		for synctest.Wait(); len(s.updates) > 1; {
			<-s.updates
		}
		s.expect("new=1 stale")
		time.Sleep(watch.length)
		watch.end()
		s.at("21").answer(wholeList, http.StatusOK)
	})
}
