package policy_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/yaml"

	"twill/internal/kubeapi"
	"twill/internal/subsystem/policy"
)

var localSubnets = [2]netip.Prefix{netip.MustParsePrefix("10.244.0.0/24"), netip.MustParsePrefix("fd00:0:0:0::/64")}

// wire returns an object as the API server sends it.
func wire(t testing.TB, object interface{ Marshal() ([]byte, error) }) kubeapi.Object {
	t.Helper()
	message, err := object.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	return kubeapi.Object{Message: message}
}

// newPod returns a pod with the host-th address of the node-th subnets. Node 0 is local.
func newPod(namespace, name string, node, host int, labels map[string]string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID("uid-" + name), Labels: labels},
		Spec:       corev1.PodSpec{NodeName: fmt.Sprint("node-", node), Containers: []corev1.Container{{}}},
		Status: corev1.PodStatus{PodIPs: []corev1.PodIP{
			{IP: fmt.Sprintf("10.244.%d.%d", node, host)},
			{IP: netip.MustParseAddr(fmt.Sprintf("fd00:0:0:%d::%d", node, host)).String()},
		}},
	}
}

func addressesOf(pod *corev1.Pod) []netip.Addr {
	var addresses []netip.Addr
	for _, ip := range pod.Status.PodIPs {
		addresses = append(addresses, netip.MustParseAddr(ip.IP))
	}
	return addresses
}

func attach(pod *corev1.Pod) policy.Attachment {
	return policy.Attachment{Addresses: addressesOf(pod), Pod: policy.PodID{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}}
}

// A model is a Cluster that takes the API's own types.
type model struct {
	*policy.Cluster
	t testing.TB
}

func newModel(t testing.TB) model { return model{policy.NewCluster(), t} }

func (m model) putPod(pod *corev1.Pod) {
	m.SetPod(pod.Namespace, pod.Name, policy.DecodePod(wire(m.t, pod)))
}

func (m model) putNamespace(namespace *corev1.Namespace) {
	m.SetNamespace(namespace.Name, policy.DecodeNamespace(wire(m.t, namespace)))
}

func (m model) putPolicy(p *networkingv1.NetworkPolicy) {
	m.SetPolicy(p.Namespace, p.Name, policy.DecodePolicy(wire(m.t, p)))
}

func (m model) putNode(node *corev1.Node) { m.SetNode(node.Name, policy.DecodeNode(wire(m.t, node))) }

func (m model) putClusterPolicy(p *v1beta1.ClusterNetworkPolicy) {
	text, err := json.Marshal(p.Spec)
	if err != nil {
		m.t.Fatal(err)
	}
	m.putClusterSpec(p.Name, string(text))
}

func (m model) putClusterSpec(name, spec string) *policy.Policy {
	object := wire(m.t, &metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: name}})
	var err error
	if object.JSON, err = yaml.YAMLToJSON([]byte("spec: " + spec)); err != nil {
		m.t.Fatal(err)
	}
	decoded := policy.DecodeClusterPolicy(object)
	m.SetPolicy("", name, decoded)
	return decoded
}

func (m model) putSpec(namespace, name, spec string) {
	p := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	if err := yaml.UnmarshalStrict([]byte(spec), &p.Spec); err != nil {
		m.t.Fatal(err)
	}
	m.putPolicy(p)
}

func (m model) compile(attachments ...policy.Attachment) *policy.Plan {
	plan := policy.Compile(m.Cluster, localSubnets, attachments)
	m.SetLocal(plan)
	return plan
}

func (m model) explain(source, destination, port string) policy.Verdict {
	m.t.Helper()
	connection, err := m.Resolve(policy.Query{Source: source, Destination: destination, Port: port})
	if err != nil {
		m.t.Fatal(err)
	}
	return m.Explain(connection, false)
}
