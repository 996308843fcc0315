package firewall

import (
	"context"
	"fmt"

	"github.com/spf13/pflag"

	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
)

// Section is the tunnel filter's part of the status.
const Section = status.Section[Filter]("tunnelFilter")

// Filter is how the tunnel's source filter stands.
type Filter struct {
	Mode string `json:"mode"`
	Drops
}

// Subsystem is the firewall, as the agent knows it.
type Subsystem struct {
	subsystem.Base
	options       Options
	noRandomPorts bool
	firewall      *Firewall
	hasTunnels    bool
}

// Name implements subsystem.Subsystem.
func (*Subsystem) Name() string { return "firewall" }

// Masquerades reports whether --ip-masq was given.
func (s *Subsystem) Masquerades() bool { return s.options.Masquerade }

// Flags implements subsystem.Subsystem.
func (s *Subsystem) Flags(flags *pflag.FlagSet) {
	flags.BoolVar(&s.options.Masquerade, "ip-masq", false, "masquerade traffic that leaves the pod network")
	flags.BoolVar(&s.noRandomPorts, "ip-masq-fully-random-disable", false, "keep source ports where possible when masquerading")
	flags.BoolVar(&s.options.OpenForward, "iptables-forward-rules", true, "open iptables' FORWARD chain for pod traffic")
	s.options.Filter = model.Enforce
	flags.Var(&s.options.Filter, "tunnel-filter", "drop tunnel packets that come from no peer: enforce, audit or off")
}

// Start implements subsystem.Subsystem.
func (s *Subsystem) Start(env subsystem.Env) (on bool, err error) {
	s.options.RandomPorts = !s.noRandomPorts
	s.firewall, err = New(env.Nftables, s.options, env.Journal)
	return true, err
}

// Watch implements subsystem.Subsystem.
func (s *Subsystem) Watch(ctx context.Context, wake func()) error {
	s.firewall.tasks.announce(ctx, wake)
	return nil
}

// Sync implements subsystem.Subsystem.
func (s *Subsystem) Sync(pass *model.Pass) error {
	s.hasTunnels = len(pass.Plan.Tunnels) > 0
	return s.firewall.Sync(pass)
}

// Status implements subsystem.Subsystem.
func (s *Subsystem) Status() (status.Report, error) {
	drops, err := ReadDrops(s.firewall.conn)
	if err != nil {
		return status.Report{}, err
	}
	mode := string(s.options.Filter)
	report, err := Section.Report(Filter{mode, drops})
	report.Info = map[string]string{"tunnel_filter": mode}
	for reason, packets := range map[string]uint64{"stranger": drops.Strangers.Packets, "stranger_audited": drops.Audited.Packets, "pod": drops.Pods.Packets} {
		report.Metrics = append(report.Metrics, status.Counter("tunnel_drops", "Packets refused at the tunnel, or in audit mode only counted.", packets, "reason", reason))
	}
	if s.hasTunnels {
		text := fmt.Sprintf("tunnel filter\t%s, %d packets from strangers, %d from pods", mode, drops.Strangers.Packets+drops.Audited.Packets, drops.Pods.Packets)
		if len(drops.Senders) > 0 {
			text += fmt.Sprint("; most from ", drops.Senders[0].Addr)
		}
		report.Rows = []status.Row{{Text: text}}
	}
	return report, err
}

// Remove implements subsystem.Subsystem.
func (*Subsystem) Remove(_ context.Context, removal *subsystem.Removal) error {
	removal.Last(func() error {
		found, err := Remove(removal.Nftables, removal.DryRun)
		for _, thing := range found {
			removal.Do(thing, func() error { return nil })
		}
		return err
	})
	return nil
}
