// Package tunnelfilter lets only peers send into the node's tunnels, and keeps
// the tunnels' own packets from being translated.
package tunnelfilter

import (
	"net"
	"net/netip"
	"slices"

	"github.com/spf13/pflag"

	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

type filter struct {
	subsystem.Base
	mode  model.Mode
	table *firewall.Table
	conn  *nft.Conn

	plan   plan
	peers  peerAddresses
	listed bool
	// inherited is what an earlier agent allowed. It holds until the first complete list.
	inherited []netip.Addr
	// unfiltered names the devices that may be carrying traffic from peers of
	// which no earlier agent left a list, as when Flannel ran here last.
	unfiltered []string
}

// New returns the subsystem, whose rules go in table.
func New(table *firewall.Table) subsystem.Subsystem {
	return &filter{mode: model.Enforce, table: table}
}

func (*filter) Name() string { return "tunnel filter" }

func (f *filter) Flags(flags *pflag.FlagSet) {
	flags.Var(&f.mode, "tunnel-filter", "drop tunnel packets that come from no peer: enforce, audit or off")
}

// Start is always on: pods are kept out of the tunnel in every mode.
func (f *filter) Start(env subsystem.Env) (bool, error) {
	f.conn = env.Nftables
	f.table.Include(f.describe)
	return true, f.inherit()
}

func (f *filter) inherit() error {
	counters, err := f.conn.Counters(firewall.ID())
	if err != nil {
		return err
	}
	for _, family := range subnet.Families {
		elements, err := f.conn.Elements(firewall.ID(), firewall.Named(peersSet, family))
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

func (f *filter) Sync(pass *model.Pass) error {
	added, removed := f.peers.update(pass)
	if justListed := pass.Listed && !f.listed; justListed || pass.Replanned || !pass.Listed && len(pass.Changed) > 0 {
		if f.listed = pass.Listed; f.listed {
			f.inherited, f.unfiltered = nil, nil
		}
		f.plan = plan{mode: f.mode, sources: pass.Config.TunnelSources, node: pass.Node, tunnels: pass.Plan.Tunnels}
		if slices.ContainsFunc(f.plan.tunnels, func(t model.Tunnel) bool { return slices.Contains(f.unfiltered, t.Device) }) {
			f.plan.mode = model.Off
		}
		f.table.Changed()
		return nil
	}
	for _, family := range subnet.Families {
		if len(added)+len(removed) > 0 && slices.ContainsFunc(f.plan.tunnels, func(t model.Tunnel) bool { return t.Family == family }) {
			f.table.UpdateSet(firewall.Named(peersSet, family), elementsOf(added, family), elementsOf(removed, family))
		}
	}
	return nil
}

func (f *filter) describe(b firewall.Builder) {
	p := f.plan
	p.peers = slices.AppendSeq(slices.Clone(f.inherited), f.peers.all())
	p.describe(b)
}
