package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"twill/internal/control"
	"twill/internal/status"
)

// stuckAfter is how long the loop may go without a pass before the agent
// counts as dead.
const stuckAfter = time.Minute

// health is the outcome of the latest pass, for other goroutines to read.
type health struct {
	log *slog.Logger

	mu       sync.Mutex
	unready  error
	lastPass time.Time
	wasReady bool
}

func newHealth(log *slog.Logger) *health {
	return &health{log: log, unready: errNotListed, lastPass: time.Now()}
}

func (h *health) set(unready error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.unready, h.lastPass = unready, time.Now()
	if unready == nil && !h.wasReady {
		h.wasReady = true
		h.log.Info("ready")
		if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
			h.log.Warn("cannot tell systemd that the agent is ready", "error", err)
		}
	}
}

// alive returns an error if the loop is stuck, which only a restart cures.
func (h *health) alive() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if since := time.Since(h.lastPass); since > stuckAfter {
		return fmt.Errorf("the loop has been stuck for %s", since.Round(time.Second))
	}
	return nil
}

// ready returns why the node's network has not converged, or nil.
func (h *health) ready() error {
	if err := h.alive(); err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.unready
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	}
}

// serve opens the control socket and the health port.
func (a *Agent) serve(ctx context.Context) error {
	socket, err := control.Listen(ctx)
	if err != nil {
		return err
	}
	status.Endpoint.Handle(a.control, a.status)
	a.serveOn(socket, a.control)
	if a.options.HealthAddress == "" {
		return nil
	}
	port, err := new(net.ListenConfig).Listen(ctx, "tcp", a.options.HealthAddress)
	if err != nil {
		return fmt.Errorf("--healthz-port: %w; choose another --healthz-port or --healthz-ip", err)
	}
	a.web.Handle("/healthz", probe(a.health.alive))
	a.web.Handle("/readyz", probe(a.health.ready))
	a.web.Handle("/metrics", a.metrics.Handler())
	a.serveOn(port, a.web)
	return nil
}

func (a *Agent) serveOn(listener net.Listener, handler http.Handler) {
	a.spawn(func(ctx context.Context, _ func()) error {
		server := &http.Server{Handler: handler, ReadTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 16 << 10}
		context.AfterFunc(ctx, func() { _ = server.Close() })
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
}
