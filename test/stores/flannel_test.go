package stores

import (
	"fmt"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
)

// The lease of a dual-stack VXLAN node as Flannel writes it, given its host
// number and its two MAC addresses. With PEER_DIR, Flannel is held to these too.
const (
	flannelAnnotations = `backend-data={"VNI":1,"VtepMAC":"%[2]s"}
backend-type=vxlan
backend-v6-data={"VNI":1,"VtepMAC":"%[3]s"}
kube-subnet-manager=true
public-ip=192.168.50.%[1]d
public-ipv6=fd00:50::%[1]d
`
	flannelRecord = `{"PublicIP":"192.168.50.%[1]d","PublicIPv6":"fd00:50::%[1]d","BackendType":"vxlan",` +
		`"BackendData":{"VNI":1,"VtepMAC":"%[2]s"},"BackendV6Data":{"VNI":1,"VtepMAC":"%[3]s"}}`

	peerMAC4, peerMAC6 = "02:00:00:00:04:77", "02:00:00:00:06:77"
)

// leaseWriters returns a twill node and, if there is one to run, a Flannel node,
// each with the lease that it must have written.
func leaseWriters(c *lab.Cluster, format string) (ours *lab.Node, want map[*lab.Node]string) {
	nodes, want := []*lab.Node{c.AddNode()}, map[*lab.Node]string{}
	if lab.HasFlannel() {
		nodes = append(nodes, c.AddNode(lab.NodeOptions{Flannel: true}))
	}
	for i, node := range nodes {
		macs := strings.Fields(node.Sh("cat /sys/class/net/flannel.1/address /sys/class/net/flannel-v6.1/address"))
		want[node] = fmt.Sprintf(format, 11+i, macs[0], macs[1])
	}
	return nodes[0], want
}

// awaitFlannelPeer waits for the entries of host 77, which has the subnets numbered 0.
func awaitFlannelPeer(t *testing.T, node *lab.Node) {
	t.Helper()
	lab.Eventually(t, func() error {
		entries := node.Sh("ip -4 route; ip -6 route; ip neigh; bridge fdb")
		for _, want := range []string{
			"10.244.0.0/24 via 10.244.0.0 dev flannel.1", "10.244.0.0 dev flannel.1 lladdr " + peerMAC4, peerMAC4 + " dev flannel.1 dst 192.168.50.77",
			"fd00:244::/64 via fd00:244:: dev flannel-v6.1", "fd00:244:: dev flannel-v6.1 lladdr " + peerMAC6, peerMAC6 + " dev flannel-v6.1 dst fd00:50::77",
		} {
			if !strings.Contains(entries, want) {
				return fmt.Errorf("%q is not among:\n%s", want, entries)
			}
		}
		return nil
	})
}

func TestAnnotationsAreFlannels(t *testing.T) {
	c := &kubeCluster{Cluster: lab.New(t, lab.Options{Families: lab.DualStack}), t: t}
	ours, want := leaseWriters(c.Cluster, flannelAnnotations)
	parse := func(lines string) map[string]string {
		annotations := map[string]string{}
		for _, line := range strings.Fields(lines) {
			key, value, _ := strings.Cut(line, "=")
			annotations[prefix+key] = value
		}
		return annotations
	}
	for node, lines := range want {
		written := node.Object().Annotations
		delete(written, "volumes.kubernetes.io/controller-managed-attach-detach")
		expect(t, "the annotations of "+node.Name, fmt.Sprint(written), fmt.Sprint(parse(lines)))
	}
	c.create("flannel", parse(fmt.Sprintf(flannelAnnotations, 77, peerMAC4, peerMAC6)), "10.244.0.0/24", "fd00:244::/64")
	awaitFlannelPeer(t, ours)
}

func TestEtcdRecordsAreFlannels(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack})
	ours, want := leaseWriters(c, flannelRecord)
	const dir = "/coreos.com/network/subnets/"
	for node, value := range want {
		key := dir + strings.ReplaceAll(fmt.Sprint(node.Subnet(lab.IPv4), "&", node.Subnet(lab.IPv6)), "/", "-")
		got, err := c.Etcd.Client.Get(t.Context(), key)
		must(t, err)
		if len(got.Kvs) != 1 {
			t.Fatalf("etcd has no key %s", key)
		}
		expect(t, "the record of "+node.Name, string(got.Kvs[0].Value), value)
		lease, err := c.Etcd.Client.TimeToLive(t.Context(), clientv3.LeaseID(got.Kvs[0].Lease))
		must(t, err)
		expect(t, "its seconds to live", lease.GrantedTTL, 24*60*60)
	}
	lease, err := c.Etcd.Client.Grant(t.Context(), 24*60*60)
	must(t, err)
	_, err = c.Etcd.Client.Put(t.Context(), dir+"10.244.0.0-24&fd00:244::-64", fmt.Sprintf(flannelRecord, 77, peerMAC4, peerMAC6), clientv3.WithLease(lease.ID))
	must(t, err)
	awaitFlannelPeer(t, ours)
}
