package lab

import (
	"context"
	"net"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"twill/internal/lab/sandbox"
)

// EtcdPrefix is where a cluster with Options.Etcd keeps its keys.
const EtcdPrefix = "/coreos.com/network"

const (
	etcdPort = 2379
	etcdURL  = "http://127.0.0.1:2379"
)

// Etcd is a one-member etcd. Its data outlives Stop and Kill.
type Etcd struct {
	*Process
	Client *clientv3.Client
}

func startEtcd(t T, ns *sandbox.Namespace) *Etcd {
	t.Helper()
	const peerURL = "http://127.0.0.1:2380"
	dir := tempDir(t)
	e := &Etcd{Process: newProcess(t, ns, "etcd")}
	e.Path = sandbox.Tool(t, "etcd")
	e.Args = []string{
		"--data-dir=" + dir, "--logger=zap", "--log-level=warn",
		"--listen-client-urls=http://0.0.0.0:2379", "--advertise-client-urls=" + etcdURL,
		"--listen-peer-urls=" + peerURL, "--initial-advertise-peer-urls=" + peerURL, "--initial-cluster=default=" + peerURL,
		"--heartbeat-interval=20", "--election-timeout=100", // It elects itself that much sooner.
	}
	e.Ready = func() error {
		_, err := get(ns, etcdURL+"/health")
		return err
	}
	e.Start()

	e.Client = etcdClient(t, dialerIn(ns))
	return e
}

func etcdClient(t T, dial dialFunc) *clientv3.Client {
	t.Helper()
	dialTCP := func(ctx context.Context, address string) (net.Conn, error) { return dial(ctx, "tcp", address) }
	client, err := clientv3.New(clientv3.Config{
		Endpoints: []string{etcdURL}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(dialTCP)},
	})
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func (e *Etcd) put(key, value string) {
	e.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	_, err := e.Client.Put(ctx, key, value)
	must(e.t, err)
}
