package agent

import (
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

// stuckAfter is how long the loop may go without a pass before the agent
// counts as dead.
const stuckAfter = time.Minute

// health is the outcome of the latest pass, for other goroutines to read.
type health struct {
	log    *slog.Logger
	notify sync.Once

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
	}
}

// podsCanStart tells systemd, which would otherwise end an agent that runs from
// its saved lease, and hold back the container runtime that waits for it.
func (h *health) podsCanStart() {
	h.notify.Do(func() {
		if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
			h.log.Warn("cannot tell systemd that the agent is ready", "error", err)
		}
	})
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
