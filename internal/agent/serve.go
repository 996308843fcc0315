package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"twill/internal/control"
	"twill/internal/status"
)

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
	status.Endpoint.Handle(a.control, func(ctx context.Context, request status.Request) (status.Status, error) {
		s, _, err := a.status(ctx, request)
		return s, err
	})
	status.LookupEndpoint.Handle(a.control, a.lookup)
	a.serveOn(socket, a.control)
	if a.options.HealthAddress == "" {
		return nil
	}
	port, err := new(net.ListenConfig).Listen(ctx, "tcp", a.options.HealthAddress)
	if err != nil {
		return fmt.Errorf("--healthz-port: %w; choose another --healthz-port or --healthz-ip", err)
	}
	web := http.NewServeMux()
	web.Handle("/healthz", probe(a.health.alive))
	web.Handle("/readyz", probe(a.health.ready))
	web.Handle("/metrics", a.metrics.handler())
	a.serveOn(port, web)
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
