package backends

import (
	"context"
	"encoding/json"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
)

// worksBesideFlannel runs Flannel on the far node, then replaces it with twill, then puts it back.
func worksBesideFlannel(t *testing.T, r row, options lab.Options) {
	options.Families = r.flannel
	p := newPair(t, r, options, lab.NodeOptions{Flannel: true})
	p.carriesTraffic()
	node := p.far.Node

	before := p.published(node)
	// The traffic starts at the other node, which cannot know of the change.
	stream := p.near.Stream(p.far.Echo(lab.IPv4))
	began := time.Now()
	node.Agent.Stop()
	node.InstallAgent(lab.Twill)
	node.Agent.Start()
	unready := time.Since(began)
	stream.WaitFlowing()
	loss := stream.Stop()
	t.Logf("from stopping Flannel to twill being ready: %s, with %+v", unready, loss)
	// Flannel takes these two devices with it.
	if loss.Lost > 0 && r.device != "flannel0" && r.device != "flannel-wg" {
		t.Error("the takeover lost packets")
	}
	if after := p.published(node); after != before && r.backend != "udp" {
		t.Errorf("Flannel published %s, and twill %s", before, after)
	}
	lab.Mesh(t, p.near, p.far)

	t.Log("back to Flannel")
	node.Agent.Stop()
	node.InstallAgent(lab.Flannel)
	node.Agent.Start()
	lab.Mesh(t, p.far, p.near)
}

// published returns a node's backend data in both families.
func (p *pair) published(node *lab.Node) string {
	if !p.cluster.Options.Etcd {
		return node.Annotation("backend-data") + " " + node.Annotation("backend-v6-data")
	}
	found, err := p.cluster.Etcd.Client.Get(context.Background(), etcdKey(node, lab.IPv4), clientv3.WithPrefix())
	var lease struct{ BackendData, BackendV6Data json.RawMessage }
	if err != nil || len(found.Kvs) != 1 || json.Unmarshal(found.Kvs[0].Value, &lease) != nil {
		p.Fatalf("the lease of %s is %v, error %v", node, found, err)
	}
	return string(lease.BackendData) + " " + string(lease.BackendV6Data)
}

// sharedWithFlannel returns the rows that Flannel runs too, for both stores.
func sharedWithFlannel(rows []row) (shared []row) {
	for _, r := range rows {
		if r.store = ""; r.flannel != nil {
			shared = append(shared, r)
		}
	}
	return shared
}

// Flannel no longer runs commands through a shell, so these need none.
func TestExtensionBesideFlannel(t *testing.T) {
	lab.NeedFlannel(t)
	t.Parallel()
	r := row{mtu: 1500, flannel: lab.IPv4Only, backend: `{
		"Type": "extension", "PreStartupCommand": "echo data", "SubnetAddCommand": "ip route replace $SUBNET via $PUBLIC_IP"
	}`}
	worksBesideFlannel(t, r, lab.Options{Backend: r.backend})
}
