package stores

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"twill/internal/kubeapi"
	"twill/internal/lab"
	"twill/subnet"
	"twill/subnet/kube"
)

// The tests of this file run one after another, to share one API server.

const (
	prefix  = kube.DefaultAnnotationPrefix + "/"
	netConf = `{"Network": "10.244.0.0/16"}`
)

// A kubeCluster runs stores for the Node "self", and counts their requests.
type kubeCluster struct {
	*lab.Cluster
	t                      *testing.T
	reads, watches, writes atomic.Int32
}

func newKubeCluster(t *testing.T) *kubeCluster { return &kubeCluster{Cluster: lab.New(t), t: t} }

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func (c *kubeCluster) count(next http.RoundTripper) http.RoundTripper {
	return transportFunc(func(r *http.Request) (*http.Response, error) {
		switch {
		case r.Method != http.MethodGet:
			c.writes.Add(1)
		case r.URL.Query().Has("watch"):
			c.watches.Add(1)
		case r.URL.Query().Get("limit") == "1": // It only asks for the newest version.
		default:
			c.reads.Add(1)
		}
		return next.RoundTrip(r)
	})
}

// start runs a store that has claimed 192.0.2.1. It goes through the relay, as a node does.
func (c *kubeCluster) start(netConf string, adjust ...func(*kube.Options, *rest.Config)) *follower {
	c.t.Helper()
	config, err := subnet.ParseConfig("net-conf.json", []byte(netConf))
	must(c.t, err)
	options := kube.Options{Config: config, NodeName: "self", AnnotationPrefix: kube.DefaultAnnotationPrefix, SetCondition: true}
	server := rest.CopyConfig(c.API.Config)
	server.Host, server.Dial, server.WrapTransport = c.API.URL, c.Outside.DialContext, c.count
	for _, change := range adjust {
		change(&options, server)
	}
	server, options.HangUp, err = kubeapi.Share(server)
	must(c.t, err)
	options.Client, err = kubeapi.New(server)
	must(c.t, err)
	store, err := kube.New(options)
	must(c.t, err)
	store.Publish(claimAt(1))
	return follow(c.t, store)
}

func (c *kubeCluster) create(name string, annotations map[string]string, podCIDRs ...string) {
	c.t.Helper()
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: annotations}, Spec: corev1.NodeSpec{PodCIDRs: podCIDRs}}
	if len(podCIDRs) > 0 {
		node.Spec.PodCIDR = podCIDRs[0]
	}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	node.Status.Addresses = []corev1.NodeAddress{
		{Type: corev1.NodeInternalIP, Address: "192.0.2.200"}, {Type: corev1.NodeExternalIP, Address: "203.0.113.9"}, {Type: corev1.NodeHostName, Address: name},
	}
	node, err := c.Kube.CoreV1().Nodes().Create(c.t.Context(), node, metav1.CreateOptions{})
	must(c.t, err)
	// This waits for the server's cache.
	lab.Eventually(c.t, func() error {
		_, err := c.Kube.CoreV1().Nodes().Get(c.t.Context(), name, metav1.GetOptions{ResourceVersion: node.ResourceVersion})
		return err
	})
}

func (c *kubeCluster) createPeer(name string, host int) {
	c.t.Helper()
	endpoint := claimAt(host).Endpoints[subnet.IPv4]
	c.create(name, map[string]string{
		prefix + "kube-subnet-manager": "true", prefix + "backend-type": "vxlan",
		prefix + "backend-data": endpoint.Data, prefix + "public-ip": endpoint.PublicIP.String(),
	}, fmt.Sprintf("10.244.%d.0/24", host))
}

func (c *kubeCluster) patch(name, patch string, subresource ...string) {
	c.t.Helper()
	_, err := c.Kube.CoreV1().Nodes().Patch(c.t.Context(), name, types.StrategicMergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	must(c.t, err)
}

func (c *kubeCluster) annotate(name, key, value string) {
	c.t.Helper()
	c.patch(name, fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, prefix+key, value))
}

func (c *kubeCluster) remove(name string) {
	c.t.Helper()
	must(c.t, c.Kube.CoreV1().Nodes().Delete(c.t.Context(), name, metav1.DeleteOptions{}))
}

// awaitSelf waits until the Node's annotations and conditions read as want.
func (c *kubeCluster) awaitSelf(want ...string) (text string) {
	c.t.Helper()
	lab.Eventually(c.t, func() error {
		node, err := c.Kube.CoreV1().Nodes().Get(c.t.Context(), "self", metav1.GetOptions{})
		if err != nil {
			return err
		}
		text = fmt.Sprint(node.Annotations)
		for _, condition := range node.Status.Conditions {
			text += fmt.Sprint(" ", condition.Type, "=", condition.Status)
		}
		for _, part := range want {
			if !strings.Contains(text, part) {
				return fmt.Errorf("the Node has %s, without %s", text, part)
			}
		}
		return nil
	})
	return text
}

func readyClaim() subnet.Claim {
	claim := claimAt(1)
	claim.Ready = true
	return claim
}

func TestKubeKeepsItsLeasePublished(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", map[string]string{prefix + "public-ipv6": "stale", prefix + "node-public-ip": "192.0.2.7"}, "10.244.1.0/24")
	store := c.start(netConf)
	known := store.awaitPublished()
	expect(t, "subnet", known.Own.Subnets()[subnet.IPv4].String(), "10.244.1.0/24")
	expect(t, "preferred address", known.Preferred[subnet.IPv4].String(), "192.0.2.7")
	expect(t, "internal addresses", fmt.Sprint(known.Internal), "[192.0.2.200]")
	published := "map[" + prefix + `backend-data:{"VNI":1,"VtepMAC":"02:00:00:00:00:01"} ` + prefix + "backend-type:vxlan " +
		prefix + "kube-subnet-manager:true " + prefix + "node-public-ip:192.0.2.7 " + prefix + "public-ip:192.0.2.1]"
	expect(t, "the Node before it is ready", c.awaitSelf(), published+" Ready=True")

	store.Publish(readyClaim())
	c.awaitSelf(published, "NetworkUnavailable=False", "Ready=True")
	expect(t, "writes", c.writes.Load(), 2)

	c.patch("self", `{"metadata":{"annotations":null}}`)
	c.awaitSelf("public-ip:192.0.2.1]", "kube-subnet-manager:true")
	c.annotate("self", "public-ip-overwrite", "198.51.100.1")
	c.awaitSelf("public-ip:198.51.100.1 ")
	c.annotate("self", "public-ip-overwrite", "somewhere")
	store.awaitTrouble(`public-ip-overwrite is "somewhere"`)

	c.remove("self")
	known = store.awaitTrouble(`there is no Node named "self"`)
	expect(t, "subnets without a Node", known.Own.Subnets(), [2]netip.Prefix{})
	c.create("self", nil, "10.244.9.0/24")
	c.awaitSelf("public-ip:192.0.2.1]", "NetworkUnavailable=False")
	expect(t, "the new subnet", store.awaitPublished().Own.Subnets()[subnet.IPv4].String(), "10.244.9.0/24")
}

func TestKubeStatusUpdatesAndRestartsCostNothing(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", nil, "10.244.1.0/24")
	c.createPeer("peer", 2)
	first := c.start(netConf)
	first.Publish(readyClaim())
	c.awaitSelf("NetworkUnavailable=False")
	c.createPeer("early", 3)
	first.awaitPeers("peer", "early") // So its watch has begun.
	first.stop()

	before := c.writes.Load()
	store := c.start(netConf)
	store.Publish(readyClaim())
	store.awaitPublished()
	wakeups := store.awaitPeers("peer", "early").wakeups
	for second := range 20 {
		for _, name := range []string{"self", "peer"} {
			c.patch(name, fmt.Sprintf(`{"status":{"conditions":[{"type":"Ready","lastHeartbeatTime":"2030-01-01T00:00:%02dZ"}]}}`, second), "status")
		}
	}
	c.createPeer("last", 4)
	expect(t, "wake-ups for 40 status updates and one new peer", store.awaitPeers("peer", "early", "last").wakeups-wakeups, 1)
	expect(t, "writes", c.writes.Load(), before)
	expect(t, "lists by two agents", c.reads.Load(), 2)
	expect(t, "watches by two agents", c.watches.Load(), 2)
}

func TestKubePeersAreTheAnnotatedNodes(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", nil, "10.244.1.0/24")
	c.create("bare", nil, "10.244.5.0/24")
	c.createPeer("peer", 2)
	store := c.start(netConf)
	peer := store.awaitPeers("peer").peers["peer"]
	want := claimAt(2).Endpoints
	want[subnet.IPv4].Subnet = netip.MustParsePrefix("10.244.2.0/24")
	expect(t, "endpoints", peer.Endpoints, want)
	expect(t, "addresses", fmt.Sprint(peer.Addresses), "[192.0.2.200 203.0.113.9]")
	node, err := c.Kube.CoreV1().Nodes().Get(t.Context(), "peer", metav1.GetOptions{})
	must(t, err)
	expect(t, "age", peer.Age.Unix(), node.CreationTimestamp.Unix())

	c.annotate("peer", "public-ip", "a\nb")
	store.await("a defect", func(k knowledge) bool {
		return strings.Contains(k.peers["peer"].Endpoints[subnet.IPv4].Defect, `public-ip is "a\nb"`)
	})
	c.annotate("peer", "kube-subnet-manager", "false")
	store.awaitPeers()
}

func TestKubeCatchesUpAfterAnOutage(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", nil, "10.244.1.0/24")
	c.createPeer("leaves", 2)
	store := c.start(netConf)
	store.awaitPublished()
	store.awaitPeers("leaves")

	c.API.Cut()
	known := store.awaitTrouble("connection refused; check that the API server is up")
	expect(t, "peers during the outage", len(known.peers), 1)
	expect(t, "published during the outage", known.Published, true)
	c.remove("leaves")
	c.createPeer("joins", 3)
	c.API.Restore()
	store.awaitPeers("joins")
	store.awaitPublished()
}

func TestKubeConnectsAnewFromANewAddress(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", nil, "10.244.1.0/24")
	store := c.start(netConf)
	store.awaitPublished()
	store.Publish(claimAt(2))
	c.awaitSelf("public-ip:192.0.2.2")
	store.await("a second watch", func(k knowledge) bool { return k.Published && c.watches.Load() > 1 })
}

func TestKubePublishesANewAddressBeforeItsWatchIsBack(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", nil, "10.244.1.0/24")
	var blind atomic.Bool
	store := c.start(netConf, func(_ *kube.Options, server *rest.Config) {
		server.Wrap(func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(r *http.Request) (*http.Response, error) {
				if r.Method == http.MethodGet && blind.Load() {
					return nil, errors.New("no more reads")
				}
				return next.RoundTrip(r)
			})
		})
	})
	store.awaitPublished()
	blind.Store(true)
	c.API.Cut()
	c.API.Restore()
	store.awaitTrouble("no more reads")
	store.Publish(claimAt(2))
	c.awaitSelf("public-ip:192.0.2.2")
}

func TestKubeCatchesUpAfterTheServerRestarts(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", nil, "10.244.1.0/24")
	c.createPeer("leaves", 2)
	store := c.start(netConf)
	store.awaitPublished()
	store.awaitPeers("leaves")

	c.API.Cut()
	c.remove("leaves")
	c.createPeer("joins", 3)
	c.API.Kill()
	c.API.Start()
	c.API.Restore()
	store.awaitPeers("joins")
	expect(t, "writes", c.writes.Load(), 1)
}

func TestKubePublishesNothingWithoutValidSubnets(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", nil)
	store := c.start(`{"Network": "10.244.0.0/16", "EnableIPv6": true, "IPv6Network": "fd00:244::/48"}`)
	store.Publish(readyClaim())
	store.awaitTrouble("has no podCIDR; run kube-controller-manager with --allocate-node-cidrs")
	c.remove("self")
	c.create("self", nil, "10.99.1.0/24", "fd00:99:0:1::/64")
	known := store.awaitTrouble("fd00:99:0:1::/64 of the Node self is outside the pod network fd00:244::/48; set IPv6Network in net-conf.json")
	expect(t, "subnets", known.Own.Subnets(), [2]netip.Prefix{})
	expect(t, "writes", c.writes.Load(), 0)
}

func TestKubeFindsThePodNetworks(t *testing.T) {
	c := newKubeCluster(t)
	networks := func(netConf string) string {
		store := c.start(netConf)
		defer store.stop()
		return store.awaitPublished().Config.Networks.String()
	}
	c.create("self", nil, "10.244.1.0/24")
	expect(t, "without kubeadm", networks("{}"), "10.244.0.0/16")

	c.remove("self")
	c.create("self", nil, "fd00:77:0:1::/64", "10.77.1.0/24")
	waiting := c.start("{}")
	expect(t, "config", waiting.awaitTrouble("set Network (or IPv6Network) in net-conf.json").Config, nil)
	_, err := c.Kube.CoreV1().ConfigMaps("kube-system").Create(t.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "kubeadm-config"},
		Data: map[string]string{"ClusterConfiguration": "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n" +
			"networking:\n  dnsDomain: cluster.local\n  podSubnet: fd00:77::/48,10.77.0.0/16\n  serviceSubnet: 10.96.0.0/12\n"},
	}, metav1.CreateOptions{})
	must(t, err)
	expect(t, "from kubeadm", waiting.awaitPublished().Config.Networks.String(), "10.77.0.0/16,fd00:77::/48")
	expect(t, "with one family off", networks(`{"EnableIPv6": false}`), "10.77.0.0/16")
	expect(t, "from the file", networks(`{"Network": "10.64.0.0/10"}`), "10.64.0.0/10")
}

func TestKubeOptions(t *testing.T) {
	c := newKubeCluster(t)
	c.create("self", nil, "10.244.1.0/24")
	c.createPeer("under-another-prefix", 2)
	store := c.start(netConf, func(o *kube.Options, _ *rest.Config) {
		o.AnnotationPrefix, o.SetCondition = "example.com/net", false
		o.NodeName, o.PodNamespace, o.PodName = "", "default", "agent"
	})
	store.Publish(readyClaim())
	store.awaitTrouble(`pods "agent" not found`)
	_, err := c.Kube.CoreV1().Pods("default").Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "agent"},
		Spec:       corev1.PodSpec{NodeName: "self", Containers: []corev1.Container{{Name: "c", Image: "i"}}},
	}, metav1.CreateOptions{})
	must(t, err)
	expect(t, "peers", len(store.awaitPublished().peers), 0)
	if node := c.awaitSelf("example.com/net-public-ip:192.0.2.1"); strings.Contains(node, "NetworkUnavailable") {
		t.Errorf("the condition was set: %s", node)
	}
}

func TestKubeSaysWhyItIsRefused(t *testing.T) {
	c := newKubeCluster(t)
	c.start(netConf, func(_ *kube.Options, server *rest.Config) { server.BearerToken = "expired" }).awaitTrouble("does not accept the token")
	store := c.start(netConf, func(_ *kube.Options, server *rest.Config) { server.Impersonate.UserName = "nobody" })
	known := store.awaitTrouble(`cannot list resource "nodes" in API group "" at the cluster scope; apply the RBAC rules`)
	expect(t, "listed", known.Listed, false)
	expect(t, "networks before any answer", known.Config.Networks.String(), "10.244.0.0/16")
}

// The agent finds its Node and its networks with no more than the manifest's RBAC.
func TestAgentRunsOnFlannelsVariables(t *testing.T) {
	c := lab.New(t, lab.Options{NetConf: `{"Network": null}`})
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	pods, err := c.Kube.CoreV1().Pods("kube-flannel").List(t.Context(), metav1.ListOptions{})
	must(t, err)
	node.Agent.Env = append(node.Agent.Env, "NODE_NAME=", "POD_NAMESPACE=kube-flannel", "POD_NAME="+pods.Items[0].Name,
		"EVENT_QUEUE_DEPTH=5000", "CONT_WHEN_CACHE_NOT_READY=false", "FLANNELD_SUBNET_FILE=/run/other/subnet.env")
	node.Agent.Start()
	env, err := node.ReadFile("/run/other/subnet.env")
	must(t, err)
	if !strings.HasPrefix(env, "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\n") {
		t.Errorf("subnet.env is:\n%s", env)
	}
}
