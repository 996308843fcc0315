package operate_test

import (
	"slices"
	"strings"
	"testing"

	"twill/internal/cnistate"
	"twill/internal/lab"
)

// steps returns the names of the steps that the doctor printed.
func steps(output string) (names []string) {
	for line := range strings.Lines(output) {
		if fields := strings.Fields(line); len(fields) > 1 && (fields[0] == "ok" || fields[0] == "FAULT" || fields[0] == "unknown") {
			names = append(names, fields[1])
		}
	}
	return names
}

func TestATraceFollowsEachKindOfDestination(t *testing.T) {
	p := newPair(t, lab.Options{Families: lab.DualStack})
	neighbour := p.a.AddPod()
	p.a.Sh("rm -r %s", cnistate.AttachmentDir) // As for pods that Flannel attached.
	for _, family := range lab.DualStack {
		for to, want := range map[*lab.Host]string{
			p.podB.Host: "route neighbour FDB peer beyond", neighbour.Host: "route destination", p.Outside: "route neighbour beyond", p.a.Host: "route",
		} {
			output := healthy(t, p.a, p.podA.IP(family).String(), to.IP(family).String())
			if !slices.Equal(steps(output), strings.Fields("veth bridge firewall policy "+want)) {
				t.Errorf("to %s in %s:\n%s", to, family, output)
			}
		}
	}
	arrival := healthy(t, p.a, p.podB.IP(lab.IPv4).String(), p.podA.IP(lab.IPv4).String(), "7")
	if err := containsAll(arrival, []string{"reply's FDB", "answers the node", "the way on node2 is not followed"}); err != nil {
		t.Error(err)
	}
	if output, err := p.a.Twill("doctor", p.podB.IP(lab.IPv4).String(), p.Outside.IP(lab.IPv4).String()); err == nil || !strings.Contains(output, "neither end is on this node") {
		t.Errorf("between two other machines: %v\n%s", err, output)
	}
}

func TestATraceMarksTheMissingStep(t *testing.T) {
	p := newPair(t)
	ends := []string{p.podA.IP(lab.IPv4).String(), p.podB.IP(lab.IPv4).String()}
	stopsAt := func(step string, args []string, words ...string) {
		t.Helper()
		if found := steps(diagnoses(t, p.a, args, append(words, " "+step+" ")...)); found[len(found)-1] != step {
			t.Errorf("the trace went on past %s: %s", step, found)
		}
	}
	p.API.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "web-only", "namespace": "default"},
		"spec": {"podSelector": {}, "ingress": [{"ports": [{"port": 80}]}]}}`)
	stopsAt("policy", append(ends, "5432"), "web-only")
	p.podB.Serve(80)
	healthy(t, p.a, append(ends, "80")...)

	// Each fault comes earlier on the way than the last. An agent would mend them.
	p.a.Agent.Stop()
	dropOnSwitch(p.Cluster, "udp dport 8472")
	stopsAt("peer", ends, "UDP port 8472 is blocked")
	veth := p.podA.Result.Interfaces[1].Name
	for _, fault := range [][2]string{
		{"FDB", "bridge fdb show dev flannel.1 | while read mac rest; do bridge fdb del $mac dev flannel.1; done"},
		{"neighbour", "ip neigh flush dev flannel.1 nud all"},
		{"route", "ip route del " + p.b.PodCIDRs[lab.IPv4].String()},
		{"bridge", "ip link set " + veth + " nomaster"},
		{"veth", "ip link set " + veth + " down"},
	} {
		p.a.Sh("%s", fault[1])
		stopsAt(fault[0], ends)
	}
}
