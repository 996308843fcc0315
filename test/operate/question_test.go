package operate_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"twill/internal/finding"
	"twill/internal/lab"
)

// applyService makes a Service of port 80, and its one slice, as the controller would.
func applyService(c *lab.Cluster, name, spec, targetPort, slicePorts, endpoints string) {
	c.API.Apply(fmt.Sprintf(`{"apiVersion": "v1", "kind": "Service", "metadata": {"name": %q, "namespace": "default"},
		"spec": {%s "ports": [{"name": "web", "port": 80, "targetPort": %s}]}}`, name, spec, targetPort))
	c.API.Apply(fmt.Sprintf(`{"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "ports": [%s], "endpoints": [%s],
		"metadata": {"name": %q, "namespace": "default", "labels": {"kubernetes.io/service-name": %[3]q}}}`, slicePorts, endpoints, name))
}

func TestAQuestionFollowsAServiceAndNamesWhatIsWrongWithIt(t *testing.T) {
	p := newPair(t, lab.Options{KubeProxy: "iptables"})
	l := newLaptop(t, p.Cluster, p.a, p.b)
	endpoint := func(ready bool) string {
		return fmt.Sprintf(`{"addresses": [%q], "nodeName": "node2", "conditions": {"ready": %t}, "targetRef": {"kind": "Pod", "namespace": "default", "name": "pod2"}}`, p.podB.IPs[0], ready)
	}
	const echo = `{"name": "web", "port": 7}`
	applyService(p.Cluster, "good", `"clusterIP": "10.96.7.7",`, "7", echo, endpoint(true))
	applyService(p.Cluster, "empty", "", "7", "", "")
	applyService(p.Cluster, "unready", "", "7", echo, endpoint(false))
	applyService(p.Cluster, "misnamed", "", `"http"`, "", endpoint(true))
	applyService(p.Cluster, "deaf", "", "8080", `{"name": "web", "port": 8080}`, endpoint(true))
	applyService(p.Cluster, "local", `"internalTrafficPolicy": "Local",`, "7", echo, endpoint(true))
	applyService(p.Cluster, "headless", `"clusterIP": "None",`, "7", echo, endpoint(true))
	applyService(p.Cluster, "outer", `"externalIPs": ["192.0.2.9"],`, "7", echo, endpoint(true))
	// This allows pods, and so not the Service's own address.
	p.API.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "to-pods", "namespace": "default"},
		"spec": {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"to": [{"podSelector": {}}]}]}}`)
	p.podA.WaitDial("tcp", netip.MustParseAddrPort("10.96.7.7:80"))

	for _, dest := range []string{"good", "svc/default/good web", "good.default.svc.cluster.local 80", "10.96.7.7 80"} {
		if output := l.says("doctor pod1 "+dest, true, "ok node1 kube-proxy", "ok node2 endpoint default/pod2 (10.244.2.2) 7/tcp"); strings.Contains(output, "unknown") {
			t.Errorf("both nodes answer, and yet:\n%s", output)
		}
	}
	l.says("policy explain default/pod1 good", true, "allowed: default/pod1 (10.244.1.2) -> default/pod2 (10.244.2.2) 7/TCP", "to-pods")
	prints(t, p.a, "policy explain 10.244.1.2 10.96.7.7 80", "The Service default/good", "allowed: ")
	prints(t, p.a, "doctor pod1 10.96.7.7 80", "ok kube-proxy", "the way on node2 is not followed")
	l.says("doctor pod1 headless 7", true, "ok node2 endpoint")
	l.says("doctor pod1 192.0.2.9 80", true, "ok node1 kube-proxy this node translates 192.0.2.9", "ok node2 endpoint")
	for question, words := range map[string]string{
		"empty": "has no endpoints; check that its selector", "unready": "no endpoints that are ready", "misnamed": "none of its pods has the targetPort http",
		"local": "internalTrafficPolicy is Local", "good 81": "has no port 81; it has 80/tcp", "nobody": `there is no pod or Service "nobody"`,
	} {
		l.says("doctor pod1 "+question, false, words)
		l.says("policy explain pod1 "+question, false, words)
	}
	l.says("doctor pod1 deaf", false, "nothing listens on default/pod2 (10.244.2.2) 8080/tcp; check the Service's targetPort")
	l.says("doctor pod1 pod2 9/udp", false, "FAULT node2 port nothing listens")
	diagnoses(t, p.a, []string{"pod1", "empty"}, "has no endpoints")
	l.says("doctor ../x pod2", false, "neither an address nor a name")

	// The agent answers from what it knows, and says so.
	p.API.Cut()
	prints(t, p.a, "policy explain default/pod1 default/pod2 7", "allowed", "from what the agent last saw")
	if output, _ := p.a.Twill("policy", "explain", "10.244.1.2", "10.96.7.7", "80"); !strings.Contains(output, "cannot tell whether 10.96.7.7 is a Service's") {
		t.Errorf("without the API server:\n%s", output)
	}
}

func TestAQuestionFindsThatNothingTranslatesAService(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	n := c.AddNode()
	diagnoses(t, n, []string{n.AddPod().Name, c.AddService(lab.EchoPort, n.AddPod()).Name, "7/udp"}, "no rule on this node translates", "kube-proxy")
}

func TestTheDoctorNamesPodsWhoseMTUIsOutOfDate(t *testing.T) {
	t.Parallel()
	n := lab.New(t).AddNode()
	pod := n.AddPod()
	prints(t, n, "doctor", "every pod has 1450")
	// As if it had started before the underlay's MTU fell.
	pod.Sh("ip link set eth0 mtu 8950")
	n.Sh("ip link set %s mtu 8950", pod.Result.Interfaces[1].Name)
	diagnoses(t, n, nil, "default/pod1 (8950)", "the agent resizes")
}

// obstacle returns a random rule of another program's for the forward hook.
// Some go by what doctor cannot simulate.
func obstacle(random *rand.Rand, pods []*lab.Pod) string {
	pod := pods[random.IntN(len(pods))].IPs[0]
	matches := []string{"ip saddr " + pod.String(), "ip daddr " + pod.String(), "tcp dport 80", "udp dport 7", `iifname "flannel.1"`}
	return matches[random.IntN(len(matches))] + []string{"", "", "", " ct state new", " ct state new", " ct state new", " ip ttl > 5", " ip ttl < 5"}[random.IntN(8)] + " drop"
}

// A sure answer must be what real traffic finds, under random policies, firewall rules and listeners.
func TestEachAnswerAgreesWithRealTraffic(t *testing.T) {
	p := newPair(t, lab.Options{KubeProxy: "nftables"})
	l := newLaptop(t, p.Cluster, p.a, p.b)
	seed, _ := strconv.ParseUint(os.Getenv("RAPID_SEED"), 10, 64)
	random := rand.New(rand.NewPCG(seed, 0))
	var pods []*lab.Pod
	for i, n := range []*lab.Node{p.a, p.a, p.b, p.b} {
		pod := n.AddPod(lab.PodOptions{Labels: map[string]string{"id": strconv.Itoa(i)}})
		if pods = append(pods, pod); i != 1 {
			pod.Serve(80)
		}
	}
	services := map[*lab.Pod]*lab.Service{}
	for _, pod := range pods {
		services[pod] = p.AddService(80, pod)
	}
	for _, pod := range []*lab.Pod{p.podA, p.podB} { // The last Service is the last that kube-proxy learns.
		pod.WaitDial("tcp", services[pods[3]].Addr(lab.IPv4))
	}

	seen := map[string]int{}
	for range 4 {
		direction := [][2]string{{"ingress", "from"}, {"egress", "to"}}[random.IntN(2)]
		policy := fmt.Sprintf(`{"podSelector": {"matchLabels": {"id": "%d"}}, "policyTypes": ["%s"], %q: [{%q: [{"podSelector": {"matchLabels": {"id": "%d"}}}]}, {"ports": [{"port": 7}]}]}`,
			random.IntN(len(pods)), strings.ToUpper(direction[0][:1])+direction[0][1:], direction[0], direction[1], random.IntN(len(pods)))
		p.API.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "random", "namespace": "default"}, "spec": ` + policy + `}`)
		rules := []string{obstacle(random, pods), obstacle(random, pods)}
		for i, n := range []*lab.Node{p.a, p.b} {
			n.Sh("nft 'add table ip other; flush table ip other; table ip other { chain c { type filter hook forward priority 5; %s; }; }'", rules[i])
		}
		for range 6 {
			order, protocol := random.Perm(len(pods)), lab.Protocols[random.IntN(2)]
			from, to := pods[order[0]], pods[order[1]]
			name, dest := to.Name, netip.AddrPortFrom(to.IPs[0], []uint16{7, 80}[random.IntN(2)])
			if random.IntN(2) == 0 {
				name, dest = services[to].Name, services[to].Addr(lab.IPv4)
			}
			question := fmt.Sprintf("doctor --json %s %s %d/%s", from.Name, name, dest.Port(), protocol)
			// A policy takes a moment to hold, and a busy machine can be slow to answer a dial.
			lab.Eventually(t, func() error {
				var report finding.Report
				output, _ := l.twill(question)
				if err := json.NewDecoder(strings.NewReader(output)).Decode(&report); err != nil {
					return fmt.Errorf("%s: %w: %s", question, err, output)
				}
				_, dialErr := from.DialWithin(500*time.Millisecond, protocol, dest)
				answer := "works"
				if report.Err() != nil {
					answer = "fails"
				} else if slices.ContainsFunc(report, func(c finding.Check) bool { return !c.Passed() }) {
					answer = "unknown"
				}
				if answer == "works" && dialErr != nil || answer == "fails" && dialErr == nil || answer == "unknown" && !strings.Contains(rules[0]+rules[1], "ttl") {
					return fmt.Errorf("%s says %q, and a dial gives %w, under %s and %q:\n%s", question, answer, dialErr, policy, rules, output)
				}
				seen[answer]++
				return nil
			})
		}
	}
	if t.Log(seen); seen["works"] == 0 || seen["fails"] == 0 {
		t.Errorf("the answers were all of a kind: %v", seen)
	}
}
