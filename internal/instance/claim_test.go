package instance

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
)

func newHost(t *testing.T) host { return host{filepath.Join(t.TempDir(), "twill"), t.TempDir()} }

func TestAnAgentKeepsItsNumber(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	want := func(when string, h host, id Identity, want int) {
		t.Helper()
		if got, err := h.claim(id); got != want || err != nil {
			t.Errorf("%s: got %d, %v; want %d", when, got, err, want)
		}
	}
	want("the first", h, Identity{"/a", "one"}, 1)
	want("the second", h, Identity{"/b", "two"}, 2)
	want("with a state folder of its own", host{h.runDir, t.TempDir()}, Identity{"/c", "three"}, 3)
	if err := os.RemoveAll(h.runDir); err != nil {
		t.Fatal(err)
	}
	want("first to start after a reboot", h, Identity{"/b", "two"}, 2)
	want("with another subnet file", h, Identity{"/d", "one"}, 1)
	want("with another store", h, Identity{"/x/../b", "four"}, 2)

	held, err := h.lock(dirOf(h.runDir, 2), 0)
	if err != nil {
		t.Fatal(err)
	}
	defer held.Close()
	if _, err := h.claim(Identity{"/e", "four"}); !errors.Is(err, ErrRunning) {
		t.Errorf("a second agent for a running one's network got %v", err)
	}
	if n, err := h.choose("/b"); n != 2 || err != nil {
		t.Errorf("a command chose %d, %v", n, err)
	}
	if n, err := h.choose("/e"); err == nil {
		t.Errorf("a command guessed %d", n)
	}
}

func TestAgentsThatStartTogetherGetANumberEach(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	var starts sync.WaitGroup
	for n := range Max {
		starts.Go(func() {
			if _, err := h.claim(Identity{"/" + strconv.Itoa(n), strconv.Itoa(n)}); err != nil {
				t.Error(err)
			}
		})
	}
	starts.Wait()
	if n, err := h.claim(Identity{"/last", "last"}); err == nil || len(h.records()) != Max {
		t.Errorf("one too many got %d, among %v", n, h.records())
	}
}
