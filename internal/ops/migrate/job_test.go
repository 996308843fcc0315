package migrate

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"
)

func TestInterruptedJobThatNeverStartedIsRemoved(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	var exists atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch {
		case r.Method != http.MethodGet:
			exists.Store(r.Method == http.MethodPatch)
			fmt.Fprint(w, "{}")
		case exists.Load():
			interrupt()
			<-r.Context().Done()
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	a, err := connect(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	c := &cluster{Options: Options{Timeout: time.Minute}, api: a, namespace: "kube-flannel"}
	if _, err := c.runOnce(ctx, tree{}, "node1"); fmt.Sprint(err) != "interrupted" || exists.Load() {
		t.Errorf("got %v, and the pod exists: %t", err, exists.Load())
	}
}
