package lab

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/deploy"
	"twill/internal/lab/sandbox"
)

// An API server takes seconds of CPU to start, and milliseconds to empty. So a
// cluster borrows one, and a new one starts only when all are lent.
var pool struct {
	mu   sync.Mutex
	idle []*pooledPlane
}

type pooledPlane struct {
	*controlPlane
	owner *lender
	// pristine is what etcd held once the manifest was applied.
	pristine map[string]string
}

// A lender is the T of something that outlives tests. Failures go to whichever
// test has borrowed it, and its clean-up waits until it is retired.
type lender struct {
	T
	cleanups []func()
}

func (l *lender) Cleanup(f func()) { l.cleanups = append(l.cleanups, f) }

func (l *lender) retire() {
	for _, f := range slices.Backward(l.cleanups) {
		f()
	}
}

var pooledFlags = []string{
	// There is no controller manager to make each namespace's default account.
	"--disable-admission-plugins=ServiceAccount",
	// It may be lent to a virtual machine.
	"--bind-address=0.0.0.0",
}

func borrowControlPlane(t T) *controlPlane {
	t.Helper()
	p := &pooledPlane{owner: new(lender)}
	pool.mu.Lock()
	if last := len(pool.idle) - 1; last >= 0 {
		p, pool.idle = pool.idle[last], pool.idle[:last]
	}
	pool.mu.Unlock()

	p.owner.T = t
	t.Cleanup(p.giveBack)
	if p.controlPlane == nil {
		if p.controlPlane = hostsControlPlane(p.owner); p.controlPlane == nil {
			p.controlPlane = startControlPlane(p.owner, sandbox.NewNet(p.owner), pooledFlags)
			p.apply(t, deploy.Manifest)
		}
		var err error
		p.pristine, err = p.contents(context.Background())
		must(t, err)
	}
	return p.controlPlane
}

func (p *pooledPlane) giveBack() {
	if p.pristine == nil || p.stopped() {
		p.owner.retire()
		return
	}
	if err := p.reset(); err != nil {
		p.owner.Logf("the API server can't be used again: %v", err)
		p.owner.retire()
		return
	}
	pool.mu.Lock()
	defer pool.mu.Unlock()
	pool.idle = append(pool.idle, p)
}

// stopped reports whether a test left one of its servers down.
func (p *pooledPlane) stopped() bool {
	return p.server != nil && (!p.server.Running() || !p.etcd.Running())
}

// selfManaged are the kinds that the API server keeps for itself, some of
// which it makes only after it is ready.
var selfManaged = []string{
	"masterleases/", "peerserverleases/", "leases/kube-system/", "apiregistration.k8s.io/", "ranges/", "servicecidrs/",
	"flowschemas/", "prioritylevelconfigurations/", "configmaps/kube-system/extension-apiserver-authentication",
	"configmaps/kube-system/kube-apiserver-", "namespaces/kube-", "services/endpoints/default/kubernetes",
	"endpointslices/default/kubernetes",
}

func (p *pooledPlane) contents(ctx context.Context) (map[string]string, error) {
	const prefix = "/registry/"
	response, err := p.etcd.Client.Get(ctx, prefix, clientv3.WithPrefix())
	if err != nil {
		return nil, err
	}
	contents := map[string]string{}
	for _, kv := range response.Kvs {
		key := string(kv.Key)
		if !slices.ContainsFunc(selfManaged, func(kind string) bool { return strings.HasPrefix(key, prefix+kind) }) {
			contents[key] = string(kv.Value)
		}
	}
	return contents, nil
}

// reset undoes a test's work in etcd itself, which covers every kind, and
// needs no finalizer or controller to agree.
func (p *pooledPlane) reset() error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	now, err := p.contents(ctx)
	if err != nil {
		return err
	}
	var undo []clientv3.Op
	for key := range now {
		if _, keep := p.pristine[key]; !keep {
			undo = append(undo, clientv3.OpDelete(key))
		}
	}
	for key, value := range p.pristine {
		if now[key] != value {
			undo = append(undo, clientv3.OpPut(key, value))
		}
	}
	const etcdTxnLimit = 128
	for ops := range slices.Chunk(undo, etcdTxnLimit) {
		if _, err := p.etcd.Client.Txn(ctx).Then(ops...).Commit(); err != nil {
			return err
		}
	}
	return poll(Patience, func() error {
		cached, err := p.kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{ResourceVersion: "0"})
		if err != nil {
			return fmt.Errorf("list Nodes: %w", err)
		}
		if len(cached.Items) > 0 {
			return errors.New("its cache still holds Nodes")
		}
		return nil
	})
}
