package backends

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
	"twill/internal/ops/migrate"
)

// worksBesideFlannel runs Flannel on the far node, then replaces it with twill, then puts it back.
func worksBesideFlannel(t *testing.T, r row, options lab.Options) {
	options.Families = r.flannel
	p := newPair(t, r, options, lab.NodeOptions{Flannel: true})
	node := p.far.Node
	p.takesOver(func() { node.Agent.Stop(); node.InstallAgent(lab.Twill) })

	t.Log("back to Flannel")
	node.Agent.Stop()
	node.InstallAgent(lab.Flannel)
	node.Agent.Start()
	lab.Mesh(t, p.far, p.near)
}

// worksBesideStandIn is worksBesideFlannel with no need for upstream's binaries.
func worksBesideStandIn(t *testing.T, r row, options lab.Options) {
	options.Families = r.flannel
	var flannel *standIn
	p := newPairWith(t, r, options, func(c *lab.Cluster, link *lab.Segment) *lab.Node {
		flannel = addStandIn(t, c, r.name, r.mtu, lab.NodeOptions{Segment: link})
		return flannel.node
	})
	flannel.addPeer(p.near.Node)
	if r.name == "wireguard" {
		p.takesOver(func() { p.sendsNothingInClearAfter(flannel.stop) })
	} else {
		p.takesOver(flannel.stop)
	}
}

// sendsNothingInClearAfter watches the far node's underlay while no agent runs there.
func (p *pair) sendsNothingInClearAfter(stopFlannel func()) {
	node, families := p.far.Node, p.cluster.Options.Families
	inClear := watchClear(node, p.near.Node)
	block := []string{migrate.BlockClearCommand}
	for _, family := range families {
		block = append(block, p.cluster.Network(family).String())
	}
	_, err := node.Twill(block...)
	p.check(err)
	lab.Reach(p, p.far, p.near)
	stopFlannel()
	send := func() {
		for _, family := range families {
			_, _ = p.far.DialWithin(100*time.Millisecond, "udp", p.near.Echo(family))
		}
	}
	if send(); inClear() != "0" {
		p.Errorf("%s packets left in clear", inClear())
	}
	node.Sh("ip route flush proto %d", kernel.RouteProtocol)
	if send(); inClear() == "0" {
		p.Error("no packet was seen without the route either")
	}
}

// takesOver checks the traffic with Flannel at the far end, and starts twill in its place.
func (p *pair) takesOver(stopFlannel func()) {
	t, r, node := p.T, p.row, p.far.Node
	p.carriesTraffic()
	before := p.published(node)
	if form := leaseForm(before); form != r.flannelData {
		t.Errorf("Flannel's lease has the data %s, want the form %s", before, r.flannelData)
	}
	// The traffic starts at the other node, which cannot know of the change.
	stream := p.near.StreamEvery(pace(), p.far.Echo(lab.IPv4))
	stopFlannel()
	node.Agent.Start()
	stream.WaitFlowing()
	if r.device == "flannel0" || r.device == "flannel-wg" { // Flannel takes these two devices with it.
		stream.Halt()
	} else if loss := stream.Stop(); loss.Lost > 0 {
		t.Errorf("the takeover lost packets: %+v", loss)
	}
	if after := p.published(node); after != before && r.backend != "udp" {
		t.Errorf("Flannel published %s, and twill %s", before, after)
	}
	lab.Mesh(t, p.near, p.far)
}

// published returns a node's backend data in both families.
func (p *pair) published(node *lab.Node) string {
	lease := leaseOf(p.T, p.cluster, node)
	return string(lease.BackendData) + " " + string(lease.BackendV6Data)
}

var identities = regexp.MustCompile(`("VtepMAC"|"PublicKey"):"[^"]+"`)

// leaseForm leaves out of published data what differs by node or by store. It
// holds the stand-in and Flannel itself to one form.
func leaseForm(data string) string {
	return strings.TrimSpace(identities.ReplaceAllString(strings.ReplaceAll(data, "null", ""), "$1:…"))
}

// sharedWithFlannel returns the rows that Flannel runs too, for both stores.
func sharedWithFlannel(rows []row) (shared []row) {
	for _, r := range rows {
		if r.store = ""; r.flannel != nil {
			if r.name == "extension" { // Flannel no longer runs commands through a shell, so these need none.
				r.backend = `{"Type": "extension", "PreStartupCommand": "echo data", "SubnetAddCommand": "ip route replace $SUBNET via $PUBLIC_IP"}`
			}
			shared = append(shared, r)
		}
	}
	return shared
}
