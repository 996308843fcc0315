package policy_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k8s.io/apimachinery/pkg/types"

	"twill/internal/lab"
	"twill/internal/subsystem/policy/reference"
)

func TestRandomPoliciesOverVXLAN(t *testing.T) {
	t.Parallel()
	tryRandomPolicies(newSite(t, 2, lab.Options{Families: lab.DualStack}), 1, 6)
}

func TestRandomPoliciesOverRoutes(t *testing.T) {
	t.Parallel()
	tryRandomPolicies(newSite(t, 2, lab.Options{Backend: "host-gw"}), 2, 4)
}

func TestRandomPoliciesOfBothKinds(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	s.defineClusterPolicies()
	tryRandomPolicies(s, 3, 8)
}

func replaceLabels(labels map[string]string) []byte {
	text, _ := json.Marshal(labels) // Strings always encode.
	return fmt.Appendf(nil, `[{"op": "add", "path": "/metadata/labels", "value": %s}]`, text)
}

// tryRandomPolicies changes policies and labels, and after each change compares
// the whole reachability matrix with the reference's. Every probe must arrive or
// be counted as dropped.
func tryRandomPolicies(s *site, seed uint64, rounds int) {
	random, namespaces := reference.NewGenerator(seed), []string{"x", "y"}
	hosts := []*lab.Host{s.Outside}
	for i := range 6 {
		options := lab.PodOptions{Namespace: namespaces[i%3%2], Ports: random.ContainerPorts()}
		hosts = append(hosts, s.addPod(i/3, options).Host)
	}
	for _, family := range s.Options.Families {
		for _, node := range s.nodes {
			s.Outside.Sh("ip route add %s via %s", node.Subnet(family), node.IP(family))
		}
		for _, host := range hosts {
			random.Addresses = append(random.Addresses, host.IP(family))
		}
	}

	outcomes := map[bool]int{}
	for round := range rounds {
		world := s.shuffle(random, namespaces)
		probes := s.matrix(world, hosts)
		s.t.Logf("seed %d, round %d", seed, round)
		s.eventually(probes)
		for _, p := range probes {
			outcomes[p.allowed]++
		}
	}
	s.t.Logf("%d probes allowed, %d denied", outcomes[true], outcomes[false])
	if outcomes[true] > 9*outcomes[false] || outcomes[false] > 9*outcomes[true] {
		s.t.Error("the random policies are too one-sided to prove much")
	}
}

// shuffle draws new labels and policies, and returns the cluster as it then is.
func (s *site) shuffle(random *reference.Generator, namespaces []string) *reference.World {
	ctx, core, world := s.t.Context(), s.Kube.CoreV1(), &reference.World{}
	for _, name := range namespaces {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: random.Labels()}}
		_, err := core.Namespaces().Update(ctx, namespace, metav1.UpdateOptions{})
		s.must(err)
		world.Namespaces = append(world.Namespaces, namespace)

		pods, err := core.Pods(name).List(ctx, metav1.ListOptions{})
		s.must(err)
		for _, pod := range pods.Items {
			pod.Labels = random.Labels()
			_, err := core.Pods(name).Update(ctx, &pod, metav1.UpdateOptions{})
			s.must(err)
			world.Pods = append(world.Pods, &pod)
		}
		for _, policyName := range []string{"one", "two"} {
			policy := random.Policy(name, policyName)
			s.put(policy)
			world.Policies = append(world.Policies, policy)
		}
	}
	if s.hasClusterPolicies {
		for _, node := range s.nodes {
			object, err := core.Nodes().Patch(ctx, node.Name, types.JSONPatchType, replaceLabels(random.Labels()), metav1.PatchOptions{})
			s.must(err)
			world.Nodes = append(world.Nodes, object)
		}
		for _, name := range []string{"one", "two", "three"} {
			policy := random.ClusterPolicy(name)
			s.putClusterPolicy(policy)
			world.ClusterPolicies = append(world.ClusterPolicies, policy)
		}
	}
	return world
}

func (s *site) matrix(world *reference.World, hosts []*lab.Host) (probes []probe) {
	// Nodes are only destinations: the source of what one sends depends on the backend.
	destinations := slices.Clone(hosts)
	for _, node := range s.nodes {
		destinations = append(destinations, node.Host)
	}
	for _, family := range s.Options.Families {
		for _, from := range hosts {
			for _, to := range destinations {
				if from == to {
					continue
				}
				for _, protocol := range protocols {
					for _, port := range reference.Ports {
						allowed := world.Allows(reference.Probe{From: from.IP(family), To: to.IP(family), Protocol: corev1.Protocol(protocol.String()), Port: port})
						probes = append(probes, s.probe(from, netip.AddrPortFrom(to.IP(family), uint16(port)), protocol, allowed))
					}
				}
			}
		}
	}
	return probes
}
