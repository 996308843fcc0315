package enforcer

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"twill/internal/model"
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
func showing(index int, numbers ...byte) model.Endpoint {
	return model.Endpoint{Port: index, Addresses: hosts(numbers...)}
}

func recorded(index int, name string, number byte) model.Endpoint {
	p := showing(index, number)
	p.Recorded, p.Pod = true, model.Pod{Name: name}
	return p
}

type identityTest struct {
	*testing.T
	identities
	cluster *policy.Cluster
}

func newIdentityTest(t *testing.T) *identityTest {
	return &identityTest{T: t, cluster: policy.NewCluster()}
}

func (t *identityTest) list(name, node string, number byte) {
	t.cluster.SetPod("", name, &policy.Pod{PodID: policy.PodID{Name: name, UID: name}, Node: node, Addresses: hosts(number)})
}

// expect identifies ports, and compares the outcome with lines like "1 web [10.244.0.2]".
func (t *identityTest) expect(ports []model.Endpoint, want ...string) {
	t.Helper()
	attachments, departed := t.update(ports, t.cluster, thisNode)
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
	t := newIdentityTest(tt)
	t.list("elsewhere", "another node", 2)
	t.expect([]model.Endpoint{showing(1, 2, 9)}, "1  [10.244.0.2 10.244.0.9]")
	t.list("web", thisNode, 2)
	t.expect([]model.Endpoint{showing(1, 2, 9)}, "1 web [10.244.0.2]")
	t.expect([]model.Endpoint{showing(1), showing(2, 2)}, "1 web [10.244.0.2]")
}

func TestAnAddressThatTwoPortsShowGoesToNeither(tt *testing.T) {
	t := newIdentityTest(tt)
	t.list("victim", thisNode, 2)
	t.list("liar", thisNode, 3)
	ports := []model.Endpoint{showing(1, 2, 3), showing(2, 2)}
	t.expect(ports, "1 liar [10.244.0.3]")
	t.expect(ports, "1 liar [10.244.0.3]", "2 victim [10.244.0.2]")
}

func TestARecordOutranksWhatAPortShows(tt *testing.T) {
	t := newIdentityTest(tt)
	t.list("stale", thisNode, 2)
	t.expect([]model.Endpoint{showing(1, 2)}, "1 stale [10.244.0.2]")
	t.expect([]model.Endpoint{showing(1, 2), recorded(2, "web", 2)}, "2 web [10.244.0.2]", "departed [10.244.0.2]")
}

func TestAPortIsNotTakenForThePodThatLeftItsAddress(tt *testing.T) {
	t := newIdentityTest(tt)
	t.list("old", thisNode, 2)
	t.expect([]model.Endpoint{showing(1, 2)}, "1 old [10.244.0.2]")
	t.expect([]model.Endpoint{showing(2, 2)}, "2  [10.244.0.2]", "departed [10.244.0.2]")
	t.list("next", thisNode, 2)
	t.expect([]model.Endpoint{showing(2, 2)}, "2 next [10.244.0.2]")
}
