// Package firewall is the agent's part of the node's packet filter: one
// nftables table for masquerading and for guarding the tunnel, and the rules in
// iptables that let pod traffic through a closed FORWARD chain. It also removes
// the rules that Flannel leaves.
package firewall

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/subnet"
)

// Table is the agent's nftables table.
var Table = nft.ID{Family: nft.Inet, Name: "twill"}

// Options are the firewall's settings from the command line.
type Options struct {
	Masquerade, RandomPorts, OpenForward bool
	// Filter says what happens to tunnel packets from hosts outside the cluster.
	Filter model.Mode
}

// A Firewall is a stage of the agent's loop.
type Firewall struct {
	options Options
	conn    *nft.Conn
	journal *journal.Journal
	table   *nft.Table
	tasks   *tasks

	peers PeerAddresses
	// inherited is what an earlier agent allowed. It holds until the first complete list.
	inherited []netip.Addr
	// unfiltered names the devices that may be carrying traffic from peers of
	// which no earlier agent left a list, as when Flannel ran here last.
	unfiltered []string
	listed     bool

	openings []*opening
	takeover takeover
	flows    flowRepair
}

// New reads what an earlier agent left, and changes nothing.
func New(conn *nft.Conn, options Options, repairs *journal.Journal) (*Firewall, error) {
	f := &Firewall{options: options, conn: conn, journal: repairs, table: conn.Table(Table, repairs), tasks: newTasks()}
	for _, flavor := range xtables.Flavors {
		f.openings = append(f.openings, newOpening(flavor, conn, repairs, f.tasks))
	}
	f.flows.watch(conn)
	return f, f.inherit()
}

func (f *Firewall) inherit() error {
	counters, err := f.conn.Counters(Table)
	if err != nil {
		return err
	}
	for _, family := range subnet.Families {
		elements, err := f.conn.Elements(Table, named(peersSet, family))
		if err != nil {
			return err
		}
		for element := range elements {
			f.inherited = append(f.inherited, element.Addr())
		}
	}
	_, enforced := counters[strangersDropped]
	if _, audited := counters[strangersAudited]; enforced || audited {
		return nil
	}
	devices, err := net.Interfaces()
	for _, device := range devices {
		f.unfiltered = append(f.unfiltered, device.Name)
	}
	return err
}

// Sync makes the firewall agree with a pass's plan.
func (f *Firewall) Sync(pass *model.Pass) error {
	f.flows.notice()
	tableErr := f.syncTable(pass)
	forwardErr := f.syncForward(pass)
	if tableErr != nil {
		return tableErr
	}
	// Flannel's rules go only once ours are in place.
	f.takeover.sync(f, pass)
	f.flows.sync(f, pass)
	return forwardErr
}

func (f *Firewall) syncTable(pass *model.Pass) error {
	added, removed := f.peers.Update(pass)
	if justListed := pass.Listed && !f.listed; justListed || pass.Replanned || !pass.Listed && len(pass.Changed) > 0 {
		if f.listed = pass.Listed; f.listed {
			f.inherited, f.unfiltered = nil, nil
		}
		f.table.Replace(f.plan(pass).ruleset())
		return f.table.Commit()
	}
	for _, addr := range removed {
		if family := subnet.FamilyOf(addr); hasTunnel(pass.Plan.Tunnels, family) {
			f.table.Remove(named(peersSet, family), nft.Key(nft.Addr(addr)))
		}
	}
	for _, addr := range added {
		if family := subnet.FamilyOf(addr); hasTunnel(pass.Plan.Tunnels, family) {
			f.table.Add(named(peersSet, family), nft.Key(nft.Addr(addr)))
		}
	}
	return f.table.Commit()
}

func (f *Firewall) plan(pass *model.Pass) plan {
	p := plan{
		Options: f.options, config: pass.Config, node: pass.Node, tunnels: pass.Plan.Tunnels,
		peers: slices.AppendSeq(slices.Clone(f.inherited), f.peers.All()),
	}
	if slices.ContainsFunc(p.tunnels, func(t model.Tunnel) bool { return slices.Contains(f.unfiltered, t.Device) }) {
		p.Filter = model.Off
	}
	return p
}

func (f *Firewall) syncForward(pass *model.Pass) error {
	var networks subnet.Networks
	if f.options.OpenForward {
		networks = pass.Node.Networks
	}
	for _, o := range f.openings {
		o.start(networks, pass)
	}
	var fault error
	for _, o := range f.openings {
		fault = cmp.Or(fault, o.collect())
	}
	return fault
}
