package operate_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"twill/internal/lab"
)

// Each case is one for which the source that the server's policy sees decides.
func TestAnswersAboutNodePortsLoadBalancersAndHostPortsAgreeWithRealTraffic(t *testing.T) {
	p := newPair(t, lab.Options{KubeProxy: "nftables"})
	l := newLaptop(t, p.Cluster, p.a, p.b)
	server := p.b.AddPod(lab.PodOptions{
		Name: "server", Labels: map[string]string{"app": "server"}, Ports: []corev1.ContainerPort{{ContainerPort: 80, HostPort: 8080, Protocol: corev1.ProtocolTCP}},
	})
	hostPort := netip.AddrPortFrom(p.b.IP(lab.IPv4), 8080)
	anywhere, local := p.AddService(80, server), p.AddService(80, server)
	balance := func(s *lab.Service, address, spec string) netip.AddrPort {
		for _, patch := range [][]string{{`{"spec": {"type": "LoadBalancer", ` + spec + `}}`}, {`{"status": {"loadBalancer": {"ingress": [{"ip": "` + address + `"}]}}}`, "status"}} {
			if _, err := p.Kube.CoreV1().Services("default").Patch(t.Context(), s.Name, types.MergePatchType, []byte(patch[0]), metav1.PatchOptions{}, patch[1:]...); err != nil {
				t.Fatal(err)
			}
		}
		p.Outside.Sh("ip route add %s via %s", address, p.b.IP(lab.IPv4))
		return netip.AddrPortFrom(netip.MustParseAddr(address), 80)
	}
	outside, tunnel := p.Outside.IP(lab.IPv4), p.a.Subnet(lab.IPv4).Addr()
	guarded := balance(anywhere, "192.0.2.1", fmt.Sprintf(`"loadBalancerSourceRanges": ["%s/32"]`, outside))
	direct := balance(local, "192.0.2.2", `"externalTrafficPolicy": "Local"`)

	type question struct {
		from *lab.Host
		to   netip.AddrPort
	}
	ask := func(q question, works bool) {
		t.Helper()
		args := fmt.Sprint(q.from.IP(lab.IPv4), " ", q.to.Addr(), " ", q.to.Port())
		lab.Eventually(t, func() error {
			traced, traceErr := l.twill("doctor " + args)
			explained, explainErr := l.twill("policy explain " + args)
			_, dialErr := q.from.DialWithin(300*time.Millisecond, "tcp", q.to)
			if (traceErr == nil) != works || (explainErr == nil) != works || (dialErr == nil) != works || strings.Contains(traced+explained, "depends on") {
				return fmt.Errorf("%s should work: %t; a dial gives %w\n%s\n%s", args, works, dialErr, traced, explained)
			}
			return nil
		})
	}
	admit := func(source netip.Addr) {
		p.API.Apply(fmt.Sprintf(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "server", "namespace": "default"},
			"spec": {"podSelector": {"matchLabels": {"app": "server"}}, "ingress": [{"from": [{"ipBlock": {"cidr": "%s/32"}}]}]}}`, source))
	}
	// These are the questions that work if the policy admits a source, and with no other.
	seenAs := map[netip.Addr][]question{
		outside:             {{p.Outside, anywhere.Via(p.b, lab.IPv4)}, {p.Outside, local.Via(p.b, lab.IPv4)}, {p.Outside, hostPort}, {p.Outside, guarded}, {p.Outside, direct}},
		tunnel:              {{p.Outside, anywhere.Via(p.a, lab.IPv4)}, {p.podA.Host, anywhere.Via(p.a, lab.IPv4)}, {p.podB.Host, anywhere.Via(p.a, lab.IPv4)}},
		p.podA.IP(lab.IPv4): {{p.podA.Host, local.Via(p.a, lab.IPv4)}, {p.podA.Host, direct}},
	}
	for _, admitted := range []netip.Addr{outside, tunnel, p.podA.IP(lab.IPv4)} {
		admit(admitted)
		for source, questions := range seenAs {
			for _, q := range questions {
				// One refusal of each is enough.
				if source == admitted || admitted == outside || source == outside && admitted == tunnel {
					ask(q, source == admitted)
				}
			}
		}
	}
	ask(question{p.podA.Host, guarded}, false)
	ask(question{p.Outside, local.Via(p.a, lab.IPv4)}, false)
	l.says(fmt.Sprint("doctor pod1 ", hostPort.Addr(), " 8080"), true, "leads to default/server", "depends on whether 10.244.1.2 is masqueraded to 192.168.50.11")
	// One node says what it sees, and where it stops.
	admit(tunnel)
	prints(t, p.a, fmt.Sprint("doctor ", outside, " ", p.a.IP(lab.IPv4), " ", anywhere.NodePort), "this node translates", "the way on node2 is not followed")
}
