// Package trafficcheck is the two ends of the test of traffic between pods with
// which `twill install --cluster` ends.
package trafficcheck

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"twill/internal/backoff"
)

const (
	port = "9000"
	// size takes many full packets, so that a wrong MTU shows.
	size = 256 << 10
	// A new pod may wait a moment for its policy verdict.
	dials           = 5
	dialTimeout     = 5 * time.Second
	transferTimeout = 10 * time.Second
)

// Serve answers clients until ctx ends: it reads size bytes, and sends them back.
func Serve(ctx context.Context) error {
	listener, err := net.Listen("tcp", ":"+port)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		conn, err := listener.Accept()
		if ctx.Err() != nil {
			return nil //nolint:nilerr // Closing the listener is how it ends.
		} else if err != nil {
			return err
		}
		data := make([]byte, size)
		_ = conn.SetDeadline(time.Now().Add(transferTimeout))
		if _, err := io.ReadFull(conn, data); err == nil {
			_, _ = conn.Write(data) // The client reports a failure.
		}
		_ = conn.Close()
	}
}

// Exchange sends data to a server, and reads it back, at each of its addresses
// in a family that this pod has too.
func Exchange(ctx context.Context, hosts []string) error {
	own, err := net.InterfaceAddrs()
	if err != nil {
		return err
	}
	err = fmt.Errorf("this pod has no address in the family of %s", hosts)
	for _, host := range hosts {
		sameFamily := func(addr net.Addr) bool {
			prefix, _ := netip.ParsePrefix(addr.String())
			return prefix.Addr().IsGlobalUnicast() && prefix.Addr().Is6() == strings.Contains(host, ":")
		}
		if slices.ContainsFunc(own, sameFamily) {
			if err = exchange(ctx, host); err != nil {
				break
			}
		}
	}
	return err
}

func exchange(ctx context.Context, host string) error {
	var conn net.Conn
	err := backoff.Retry(ctx, backoff.Backoff{Min: time.Second}, dials, func() (err error) {
		conn, err = (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", net.JoinHostPort(host, port))
		return err
	})
	if err != nil {
		return fmt.Errorf("cannot connect to the pod at %s (%w); check that the nodes reach each other on the backend's port", host, err)
	}
	defer conn.Close()
	data := make([]byte, size)
	_ = conn.SetDeadline(time.Now().Add(transferTimeout))
	if _, err = conn.Write(data); err == nil {
		_, err = io.ReadFull(conn, data)
	}
	if err != nil {
		return fmt.Errorf("connected to the pod at %s, but large packets do not pass (%w); check the MTU between the nodes", host, err)
	}
	return nil
}
