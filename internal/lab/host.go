package lab

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"sync"

	"twill/internal/lab/sandbox"
)

// A Host is anything with an address: a node, a pod, or a machine outside the
// cluster. It answers on EchoPort from the start.
type Host struct {
	*sandbox.Namespace
	Name string
	// IPs holds its first address in each family that it has.
	IPs []netip.Addr

	t T

	mu      sync.Mutex
	sockets []io.Closer
}

// An Endpoint is a *Host, a *Node or a *Pod.
type Endpoint interface{ host() *Host }

func (h *Host) host() *Host { return h }

// NewHost gives a namespace that the test made the lab's traffic methods.
func NewHost(t T, name string, ns *sandbox.Namespace, ips ...netip.Addr) *Host {
	t.Helper()
	h := &Host{Namespace: ns, Name: name, IPs: ips, t: t}
	t.Cleanup(h.Close)
	h.Serve(EchoPort)
	return h
}

// Close stops the host's echo servers and lets go of its namespace.
func (h *Host) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, socket := range h.sockets {
		_ = socket.Close()
	}
	h.sockets = nil
	h.Namespace.Close()
}

func (h *Host) String() string { return h.Name }

// IP returns the host's address in a family, or the zero Addr.
func (h *Host) IP(family Family) netip.Addr { return ofFamily(h.IPs, family) }

// Echo returns where the host's echo server listens in a family.
func (h *Host) Echo(family Family) netip.AddrPort { return netip.AddrPortFrom(h.IP(family), EchoPort) }

func ofFamily(addrs []netip.Addr, family Family) netip.Addr {
	for _, addr := range addrs {
		if addr.Is6() == (family == IPv6) {
			return addr
		}
	}
	return netip.Addr{}
}

// Process returns a daemon on this host, not yet started.
func (h *Host) Process(path string, args ...string) *Process {
	h.t.Helper()
	p := newProcess(h.t, h.Namespace, filepath.Base(path)+" on "+h.Name)
	p.Path, p.Args = path, args
	return p
}

// DialContext connects from this host to an IP address and port.
func (h *Host) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return dialerIn(h.Namespace)(ctx, network, address)
}

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

func dialerIn(ns *sandbox.Namespace) dialFunc {
	return func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = ns.Do(func() (err error) {
			// With one address to try, the dialer stays on this thread.
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}
}

// Get fetches a URL from this host. Any status but 200 is an error, and comes
// with the body too.
func (h *Host) Get(url string) (string, error) { return get(h.Namespace, url) }

func get(ns *sandbox.Namespace, url string) (string, error) {
	client := http.Client{
		Transport: &http.Transport{DialContext: dialerIn(ns), DisableKeepAlives: true},
		Timeout:   Patience / 4,
	}
	response, err := client.Get(url)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return string(body), err
}
