package policy_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
)

// A tiered is a ClusterNetworkPolicy whose rules are an action and perhaps protocols.
type tiered struct {
	tier     string
	priority int
	// subject is a role.
	subject string
	rules   []string
}

// A tierCase has some policies, and the ports that they leave open between their subject and their peer.
type tierCase struct {
	name          string
	policies      []tiered
	networkPolicy string
	reached       string
}

const allPorts = "TCP/8080 TCP/8081 UDP/8080 UDP/8081 SCTP/8080 SCTP/8081"

func on(protocols ...string) string { return ", protocols: [" + strings.Join(protocols, ", ") + "]" }

// onPort is port 8080 of some protocols.
func onPort(protocols ...string) string {
	var ports []string
	for _, protocol := range protocols {
		ports = append(ports, "{"+protocol+": {destinationPort: {number: 8080}}}")
	}
	return on(ports...)
}

// casesWithin cover what upstream's conformance suite checks of one tier by itself.
func casesWithin(tier string) []tierCase {
	at := func(priority int, rules ...string) tiered { return tiered{tier, priority, "db", rules} }
	const ranges = "{tcp: {destinationPort: {range: {start: 8000, end: 8080}}}}, {udp: {destinationPort: {range: {start: 8080, end: 8081}}}}, " +
		"{sctp: {destinationPort: {range: {start: 8081, end: 9000}}}}"
	each := onPort("tcp", "udp", "sctp")
	return []tierCase{
		{"an earlier rule denies", []tiered{at(1, "Deny", "Accept")}, "", ""},
		{"an earlier rule accepts", []tiered{at(1, "Accept", "Deny")}, "", allPorts},
		{"a port is denied", []tiered{at(1, "Deny"+each, "Accept")}, "", "TCP/8081 UDP/8081 SCTP/8081"},
		{"an earlier rule passes", []tiered{at(1, "Pass", "Deny")}, "", allPorts},
		{"a port is accepted", []tiered{at(1, "Accept"+each, "Deny")}, "", "TCP/8080 UDP/8080 SCTP/8080"},
		{"ranges", []tiered{at(1, "Deny"+on(ranges))}, "", "TCP/8081 SCTP/8080"},
		{"a port is passed", []tiered{at(1, "Pass"+each, "Deny")}, "", "TCP/8080 UDP/8080 SCTP/8080"},
		{"named ports", []tiered{at(1, "Accept"+on("{destinationNamedPort: web}, {destinationNamedPort: dns}"), "Deny")}, "", "TCP/8080 UDP/8081"},
		{"the lower priority is first", []tiered{at(2, "Deny"), at(1, "Accept"+onPort("tcp"))}, "", "TCP/8080"},
		{"equal priorities all apply, each to its own subject", []tiered{at(1, "Deny"+onPort("tcp")), at(1, "Deny"+onPort("udp")), {tier, 1, "jailed", []string{"Deny"}}}, "",
			"TCP/8081 UDP/8081 SCTP/8080 SCTP/8081"},
		{"Pass skips later policies", []tiered{at(1, "Pass"+onPort("sctp")), at(2, "Deny")}, "", "SCTP/8080"},
	}
}

func casesAcrossTiers() []tierCase {
	admin := func(rules ...string) tiered { return tiered{"Admin", 9, "db", rules} }
	baseline := func(rules ...string) tiered { return tiered{"Baseline", 1, "db", rules} }
	return []tierCase{
		{"Admin outranks NetworkPolicy", []tiered{admin("Deny"+onPort("tcp"), "Accept"+onPort("udp"))}, "{ports: [{protocol: TCP}]}", "TCP/8081 UDP/8080"},
		{"Pass leaves it to NetworkPolicy", []tiered{admin("Pass", "Deny")}, "{ports: [{port: 8081}]}", "TCP/8081"},
		{"NetworkPolicy outranks Baseline", []tiered{baseline("Accept"+onPort("udp"), "Deny")}, "{ports: [{port: 8080}]}", "TCP/8080"},
		{"Pass leaves it to Baseline", []tiered{admin("Pass", "Accept"), baseline("Accept"+onPort("udp"), "Deny")}, "", "UDP/8080"},
	}
}

func TestTiersPrioritiesAndActions(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{})
	s.defineClusterPolicies()
	ports := []corev1.ContainerPort{{Name: "web", ContainerPort: 8080, Protocol: "TCP"}, {Name: "dns", ContainerPort: 8081, Protocol: "UDP"}}
	subject, peer := s.addPod(0, lab.PodOptions{Labels: asDB.Labels, Ports: ports}), s.addPod(1, lab.PodOptions{Labels: asTrusted.Labels, Ports: ports})
	secondSubject, other := s.addPod(0, asJailed), s.addPod(0)
	pods := func(role string) string {
		return "{pods: {namespaceSelector: {}, podSelector: {matchLabels: {role: " + role + "}}}}"
	}
	try := func(c tierCase, directions ...string) {
		t.Logf("%s, %s: %s", c.policies[0].tier, directions, c.name)
		for i, p := range c.policies {
			spec := fmt.Sprintf("tier: %s, priority: %d, subject: %s", p.tier, p.priority, pods(p.subject))
			for _, direction := range directions {
				var rules []string
				for _, rule := range p.rules {
					rules = append(rules, fmt.Sprintf("{%s: [%s], action: %s}", map[string]string{"ingress": "from", "egress": "to"}[direction], pods("trusted"), rule))
				}
				spec += fmt.Sprintf(", %s: [%s]", direction, strings.Join(rules, ", "))
			}
			s.putClusterSpec(fmt.Sprint("p", i), "{"+spec+"}")
			defer s.deleteClusterPolicy(fmt.Sprint("p", i))
		}
		spared := !slices.ContainsFunc(c.policies, func(p tiered) bool { return p.subject == "jailed" })
		probes := slices.Concat(s.allowed(other, peer), s.between(secondSubject.Host, peer.Host, spared), s.between(peer.Host, secondSubject.Host, spared))
		if c.networkPolicy != "" {
			s.putPolicy("own", fmt.Sprintf("{podSelector: {matchLabels: {role: db}}, ingress: [%[1]s], egress: [%[1]s]}", c.networkPolicy))
			defer s.deletePolicy("own")
		} else {
			probes = slices.Concat(probes, s.allowed(other, subject), s.allowed(subject, other))
		}
		for direction, ends := range map[string][2]*lab.Pod{"ingress": {peer, subject}, "egress": {subject, peer}} {
			for _, protocol := range protocols {
				for _, port := range []uint16{8080, 8081} {
					allowed := !slices.Contains(directions, direction) || strings.Contains(" "+c.reached, fmt.Sprintf(" %s/%d", protocol, port))
					probes = append(probes, s.probe(ends[0].Host, netip.AddrPortFrom(ends[1].IP(lab.IPv4), port), protocol, allowed))
				}
			}
		}
		s.eventually(probes)
	}
	for _, tier := range []string{"Admin", "Baseline"} {
		cases := casesWithin(tier)
		try(cases[0], "ingress")
		try(cases[0], "egress")
		for _, c := range cases {
			try(c, "ingress", "egress")
		}
	}
	for _, c := range casesAcrossTiers() {
		try(c, "ingress", "egress")
	}
}
