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
		return &http.Response{StatusCode: code, Body: body, Header: http.Header{"Retry-After": {"30"}}}, nil
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
}

// play mirrors each Node's podCIDR.
func play(t *testing.T, scene func(*script)) { playMirror(t, false, scene) }

func playMirror(t *testing.T, strict bool, scene func(*script)) {
	synctest.Test(t, func(t *testing.T) {
		s := &script{t: t, requests: make(chan *exchange, 1), updates: make(chan Update[string], 16)}
		go Mirror[string]{
			Collection: Collection{Path: "/api/v1/nodes"},
			Decode:     func(o Object) *string { return new(o.Spec().Text(1)) },
			Equal:      func(a, b *string) bool { return *a == *b },
			Strict:     strict,
			Notify:     func(u Update[string]) { s.updates <- u },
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
			got = append(got, "trouble")
		} else if len(update.Changed) == 0 {
			got = append(got, "well")
		}
	}
	if slices.Sort(got); strings.Join(got, " ") != want {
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

const firstList = "limit=500&resourceVersion=0"

var tooOld = encodeEvent("ERROR", &metav1.Status{Code: http.StatusGone})

func TestAListCountsOnlyOnceItIsWhole(t *testing.T) {
	play(t, func(s *script) {
		wire := nodeList("5", "", "a=1", "b=2")
		s.answer(firstList, http.StatusOK).send(wire[:len(wire)-10]).end()
		s.expect("trouble")
		s.answer(firstList, http.StatusOK).send(nodeList("5", "more", "a=1")).end()
		s.expect("")
		s.answer("continue=more&limit=500", http.StatusOK).send(nodeList("5", "", "b=2")).end()
		s.expect("a=1 b=2")
	})
}

func TestAWatchResumesWithoutAList(t *testing.T) {
	play(t, func(s *script) {
		s.answer(firstList, http.StatusOK).send(nodeList("5", "", "a=1")).end()
		s.expect("a=1")
		watch := s.watch("5").send(encodeEvent("MODIFIED", nodeAt("6", "a=1")))
		s.expect("")
		watch.send(encodeEvent("BOOKMARK", nodeAt("9", ""))).end()
		s.expect("")

		s.answer("resourceVersion=9&watch=true", http.StatusTooManyRequests).end()
		s.expect("trouble")
		refused := time.Now()
		watch = s.watch("9")
		if waited := time.Since(refused); waited < 30*time.Second {
			s.t.Errorf("came back after %s, though told to wait 30s", waited)
		}
		s.expect("well")
		watch.send(encodeEvent("DELETED", nodeAt("10", "a=1")))
		s.expect("a=gone")

		// This watch stays open, and never says another word.
		s.watch("10")
		s.expect("trouble well")
	})
}

func TestALostHistoryIsMadeUpForByAList(t *testing.T) {
	play(t, func(s *script) {
		s.answer(firstList, http.StatusOK).send(nodeList("5", "", "a=1", "b=2", "c=3")).end()
		s.expect("a=1 b=2 c=3")
		s.watch("5").send(tooOld)
		s.answer("limit=500", http.StatusOK).send(nodeList("20", "", "a=1", "b=9")).end()
		s.expect("b=9 c=gone")
		s.watch("20")
	})
}

func TestAStrictMirrorIsInTroubleUntilItHasListedAgain(t *testing.T) {
	playMirror(t, true, func(s *script) {
		s.answer(firstList, http.StatusOK).send(nodeList("5", "", "a=1")).end()
		s.expect("a=1")
		s.watch("5").CloseWithError(io.ErrUnexpectedEOF)
		list := s.answer("limit=500", http.StatusOK)
		s.expect("trouble")
		list.send(nodeList("6", "", "a=1")).end()
		s.expect("well")
	})
}

func TestAgentsOfALargeClusterTakeTurnsToList(t *testing.T) {
	var pairs []string
	for i := range 5000 {
		pairs = append(pairs, fmt.Sprint(i, "=1"))
	}
	wire, waited := nodeList("5", "", pairs...), 0
	const agents = 10
	for range agents {
		play(t, func(s *script) {
			s.answer(firstList, http.StatusOK).send(wire).end()
			<-s.updates
			s.watch("5").send(tooOld)
			next := <-s.requests
			if s.requests <- next; next.query.Get("limit") != "1" {
				return // Its turn came within a second.
			}
			waited++
			// Until its turn, it follows what happens from now on.
			s.answer("limit=1", http.StatusOK).send(nodeList("20", "more", "0=1")).end()
			watch := s.watch("20").send(encodeEvent("ADDED", nodeAt("21", "new=1")))
			s.expect("new=1")
			time.Sleep(watch.length)
			watch.end()
			s.answer("resourceVersion=21", http.StatusOK)
		})
	}
	if waited < agents/2 {
		t.Errorf("only %d of %d agents put off their list", waited, agents)
	}
}
