package lab

import (
	"context"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"sync"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// API is a cluster's kube-apiserver. Nodes reach it through a relay on
// Cluster.Outside, as they would through a load balancer; the test reaches it
// directly.
type API struct {
	// Process is the real server, which takes seconds to start again. For an
	// outage, Cut and Restore take no time.
	*Process
	// URL is where nodes find it.
	URL string
	// Config is an administrator's, for clients in the test's own process.
	Config *rest.Config
	// Kubeconfig is an administrator's file, for programs on any Host but a pod.
	Kubeconfig string
	// CertFile is its certificate and authority. KeyFile also signs tokens.
	CertFile, KeyFile string

	c     *Cluster
	plane *controlPlane
	cut   func()
}

func newAPI(c *Cluster) *API {
	c.t.Helper()
	var plane *controlPlane
	if c.Options.APIServerFlags == nil {
		plane = borrowControlPlane(c.t)
	} else {
		plane = startControlPlane(c.t, c.Outside.Namespace, c.Options.APIServerFlags)
	}
	a := &API{
		Process: plane.server, URL: "https://" + c.controlAddr(apiPort), Config: rest.CopyConfig(plane.admin),
		CertFile: plane.certFile, KeyFile: plane.keyFile, c: c, plane: plane,
	}
	a.Kubeconfig = a.KubeconfigFor(plane.admin.BearerToken)
	a.Restore()
	c.t.Cleanup(a.Cut)
	return a
}

// KubeconfigFor writes a file like Kubeconfig with another token.
func (a *API) KubeconfigFor(token string) string {
	a.c.t.Helper()
	path := filepath.Join(tempDir(a.c.t), "kubeconfig")
	must(a.c.t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"lab": {Server: a.URL, CertificateAuthority: a.CertFile}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"lab": {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
		CurrentContext: "lab",
	}, path))
	return path
}

// Apply applies a manifest, in YAML or JSON. twill's own is already applied,
// except with Options.APIServerFlags.
func (a *API) Apply(manifest string) {
	a.c.t.Helper()
	a.plane.apply(a.c.t, []byte(manifest))
}

// Cut closes every connection from the nodes and refuses new ones, until
// Restore. Cluster.Kube still works, so the cluster can change meanwhile.
func (a *API) Cut() {
	if a.cut != nil {
		a.cut()
		a.cut = nil
	}
}

// Restore undoes Cut.
func (a *API) Restore() {
	a.c.t.Helper()
	if a.cut != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	var (
		relays    sync.WaitGroup
		listeners []net.Listener
	)
	a.cut = func() {
		cancel()
		for _, listener := range listeners {
			_ = listener.Close()
		}
		relays.Wait()
	}
	for _, ip := range a.c.Outside.IPs {
		var listener net.Listener
		a.c.Outside.Must(func() (err error) {
			listener, err = net.Listen("tcp", net.JoinHostPort(ip.String(), fmt.Sprint(apiPort)))
			return err
		})
		listeners = append(listeners, listener)
		relays.Go(func() {
			for {
				client, err := listener.Accept()
				if err != nil {
					return
				}
				relays.Go(func() { a.relay(ctx, client) })
			}
		})
	}
}

func (a *API) relay(ctx context.Context, client net.Conn) {
	defer client.Close()
	server, err := a.plane.dial(ctx, "tcp", apiLoopback)
	if err != nil {
		return
	}
	defer server.Close()
	ctx, done := context.WithCancel(ctx)
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from) // Both ends see the close.
		done()
	}
	go pipe(server, client)
	go pipe(client, server)
	<-ctx.Done()
}
