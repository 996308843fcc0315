package enforcer

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"twill/internal/subsystem/policy"
)

const thisNode = "here"

func hosts(numbers ...byte) []netip.Addr {
	var addresses []netip.Addr
	for _, number := range numbers {
		addresses = append(addresses, netip.AddrFrom4([4]byte{10, 244, 0, number}))
	}
	return addresses
}

// showing returns a port with no record, whose pod shows some addresses.
func showing(index int, numbers ...byte) port {
	return port{Attachment: policy.Attachment{Port: index, Addresses: hosts(numbers...)}}
}

func recorded(index int, name string, number byte) port {
	p := showing(index, number)
	p.recorded, p.Pod = true, policy.PodID{Name: name}
	return p
}

type censusTest struct {
	*testing.T
	census
	cluster *policy.Cluster
}

func newCensusTest(t *testing.T) *censusTest { return &censusTest{T: t, cluster: policy.NewCluster()} }

func (t *censusTest) list(name, node string, number byte) {
	t.cluster.SetPod("", name, &policy.Pod{PodID: policy.PodID{Name: name, UID: name}, Node: node, Addresses: hosts(number)})
}

// expect counts ports, and compares the outcome with lines like "1 web [10.244.0.2]".
func (t *censusTest) expect(ports []port, want ...string) {
	t.Helper()
	attachments, departed := t.count(ports, t.cluster, thisNode)
	var got []string
	for _, a := range attachments {
		got = append(got, fmt.Sprint(a.Port, " ", a.Pod.Name, " ", a.Addresses))
	}
	if len(departed) > 0 {
		got = append(got, fmt.Sprint("departed ", departed))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAPortWithNoRecordKeepsWhatItsPodsStatusConfirmed(tt *testing.T) {
	t := newCensusTest(tt)
	t.list("elsewhere", "another node", 2)
	t.expect([]port{showing(1, 2, 9)}, "1  [10.244.0.2 10.244.0.9]")
	t.list("web", thisNode, 2)
	t.expect([]port{showing(1, 2, 9)}, "1 web [10.244.0.2]")
	t.expect([]port{showing(1), showing(2, 2)}, "1 web [10.244.0.2]")
}

func TestAnAddressThatTwoPortsShowGoesToNeither(tt *testing.T) {
	t := newCensusTest(tt)
	t.list("victim", thisNode, 2)
	t.list("liar", thisNode, 3)
	ports := []port{showing(1, 2, 3), showing(2, 2)}
	t.expect(ports, "1 liar [10.244.0.3]")
	t.expect(ports, "1 liar [10.244.0.3]", "2 victim [10.244.0.2]")
}

func TestARecordOutranksWhatAPortShows(tt *testing.T) {
	t := newCensusTest(tt)
	t.list("stale", thisNode, 2)
	t.expect([]port{showing(1, 2)}, "1 stale [10.244.0.2]")
	t.expect([]port{showing(1, 2), recorded(2, "web", 2)}, "2 web [10.244.0.2]", "departed [10.244.0.2]")
}

func TestAPortIsNotTakenForThePodThatLeftItsAddress(tt *testing.T) {
	t := newCensusTest(tt)
	t.list("old", thisNode, 2)
	t.expect([]port{showing(1, 2)}, "1 old [10.244.0.2]")
	t.expect([]port{showing(2, 2)}, "2  [10.244.0.2]", "departed [10.244.0.2]")
	t.list("next", thisNode, 2)
	t.expect([]port{showing(2, 2)}, "2 next [10.244.0.2]")
}
