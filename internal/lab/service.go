package lab

import (
	"context"
	"fmt"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab/sandbox"
)

// launchKubeProxy runs the real kube-proxy, in mode "iptables" or "nftables".
func (n *Node) launchKubeProxy(mode string) *Process {
	n.t.Helper()
	var networks []string
	for _, family := range n.c.Options.Families {
		networks = append(networks, n.c.Network(family).String())
	}
	proxy := n.Process(sandbox.Tool(n.t, "kube-proxy"),
		"--kubeconfig="+n.c.API.Kubeconfig, "--hostname-override="+n.Name,
		"--proxy-mode="+mode, "--cluster-cidr="+strings.Join(networks, ","), "--iptables-min-sync-period=0",
		"--conntrack-max-per-core=0", "--oom-score-adj=0", // Both would reach outside the sandbox.
	)
	proxy.Ready = func() error {
		_, err := n.Get("http://127.0.0.1:10256/livez")
		return err
	}
	proxy.Launch()
	return proxy
}

// A Service has a ClusterIP in each family and a node port, for TCP and UDP.
// It needs kube-proxy, which follows it a moment later: begin with WaitDial.
type Service struct {
	Name     string
	IPs      []netip.Addr
	Port     uint16
	NodePort uint16

	c         *Cluster
	namespace string
}

var serviceProtocols = []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP}

// AddService leads a port, such as EchoPort, to the same port of some pods.
func (c *Cluster) AddService(port uint16, pods ...*Pod) *Service {
	c.t.Helper()
	return c.AddNamedService(metav1.NamespaceDefault, fmt.Sprint("service", c.lastService.Add(1)), port, pods...)
}

// AddNamedService is AddService with a name, in a namespace that exists.
func (c *Cluster) AddNamedService(namespace, name string, port uint16, pods ...*Pod) *Service {
	c.t.Helper()
	s := &Service{Name: name, Port: port, c: c, namespace: namespace}
	spec := corev1.ServiceSpec{Type: corev1.ServiceTypeNodePort}
	for _, family := range c.Options.Families {
		spec.IPFamilies = append(spec.IPFamilies, corev1.IPFamily(family.String()))
	}
	if len(spec.IPFamilies) > 1 {
		spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
	}
	for _, protocol := range serviceProtocols {
		spec.Ports = append(spec.Ports, corev1.ServicePort{Name: strings.ToLower(string(protocol)), Protocol: protocol, Port: int32(port)})
	}
	service, err := c.Kube.CoreV1().Services(namespace).
		Create(context.Background(), &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: s.Name}, Spec: spec}, metav1.CreateOptions{})
	must(c.t, err)
	s.NodePort = uint16(service.Spec.Ports[0].NodePort) // One port number gets one node port.
	for _, ip := range service.Spec.ClusterIPs {
		s.IPs = append(s.IPs, netip.MustParseAddr(ip))
	}
	s.SetEndpoints(pods...)
	return s
}

// Addr returns the ClusterIP and port in a family.
func (s *Service) Addr(family Family) netip.AddrPort {
	return netip.AddrPortFrom(ofFamily(s.IPs, family), s.Port)
}

// Via returns the node port on a node.
func (s *Service) Via(n *Node, family Family) netip.AddrPort {
	return netip.AddrPortFrom(n.IP(family), s.NodePort)
}

// SetEndpoints replaces the pods behind the Service.
func (s *Service) SetEndpoints(pods ...*Pod) {
	s.c.t.Helper()
	ctx, client := context.Background(), s.c.Kube.DiscoveryV1().EndpointSlices(s.namespace)
	for _, family := range s.c.Options.Families {
		slice := &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{
				Name: s.Name + "-" + strings.ToLower(family.String()), Labels: map[string]string{discoveryv1.LabelServiceName: s.Name},
			},
			AddressType: discoveryv1.AddressType(family.String()),
		}
		for _, protocol := range serviceProtocols {
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{
				Name: new(strings.ToLower(string(protocol))), Protocol: &protocol, Port: new(int32(s.Port)),
			})
		}
		for _, pod := range pods {
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{pod.IP(family).String()}, NodeName: &pod.Node.Name,
			})
		}
		_, err := client.Update(ctx, slice, metav1.UpdateOptions{})
		if apierrors.IsNotFound(err) {
			_, err = client.Create(ctx, slice, metav1.CreateOptions{})
		}
		must(s.c.t, err)
	}
}
