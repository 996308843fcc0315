// Package doctor finds why a node's pod network is broken. It asks the agent,
// reads the kernel and pings peers, and changes nothing.
package doctor

import (
	"context"
	"errors"
	"log/slog"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/control"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
	"twill/internal/underlay"
	"twill/subnet"
)

// Options says where to look, and how far.
type Options struct {
	subsystem.Paths
	Subsystems []subsystem.Subsystem
	// MaxPeers bounds the pings, each of which takes room in the neighbour table.
	MaxPeers int
}

// patient is what is known of the node before any check.
type patient struct {
	Options
	status.Status
	// absence, if not nil, says why the agent gave no Status. It was then pieced
	// together from subnet.env and the kernel.
	absence error
	host    *kernel.Host
}

// Examine checks the node and its way to its peers.
func Examine(ctx context.Context, options Options) (Report, error) {
	p, err := admit(ctx, options)
	if err != nil {
		return nil, err
	}
	report := Report{p.checkAgent()}
	for _, s := range options.Subsystems {
		report = append(report, s.Check(ctx, &subsystem.Examination{Paths: p.Paths, Status: p.Status, NoAgent: p.absence, Host: p.host})...)
	}
	report = append(report, p.checkPlugin(), checkConntrack())
	if len(p.Subnets) > 0 {
		report = append(report, p.checkBridge(), p.checkOverlap(), p.checkAddresses(), p.checkFirewall())
	}
	if len(p.Sessions) > 0 {
		report = append(report, p.checkSessions())
	}
	if p.Backend != "" {
		report = append(report, p.checkLeases(), p.checkPeers(ctx))
	}
	return report, nil
}

func admit(ctx context.Context, options Options) (*patient, error) {
	p := &patient{Options: options}
	k, err := kernel.Open(journal.New(slog.Default()))
	if err != nil {
		return nil, err
	}
	defer k.Close()
	if err := k.Refresh(); err != nil {
		return nil, err
	}
	p.host = k.Host()

	p.Status, err = status.Endpoint.Call(ctx, status.Request{Peers: true})
	if errors.Is(err, control.ErrNoAgent) || errors.Is(err, control.ErrStuck) {
		p.absence = err
		p.reconstruct()
		return p, nil
	}
	return p, err
}

// reconstruct learns what it can from what the last agent left.
func (p *patient) reconstruct() {
	text, _ := os.ReadFile(p.SubnetFile)
	env, _ := subnet.ParseEnv(text) // checkPlugin says what is wrong with it.
	p.Networks, p.MTU = env.Networks, env.MTU
	for _, gateway := range env.Gateways {
		if gateway.IsValid() {
			p.Subnets = append(p.Subnets, status.SubnetOf(gateway.Masked()))
		}
	}
	for _, link := range p.host.Interfaces {
		if vxlan, ok := link.Link.(*netlink.Vxlan); ok && kernel.IsOverlay(link.Name) {
			p.Tunnels = append(p.Tunnels, model.Tunnel{
				Family: subnet.FamilyOf(kernel.Addr(vxlan.SrcAddr)), Device: link.Name, Protocol: unix.IPPROTO_UDP, Port: uint16(vxlan.Port),
			})
		}
	}
	choices, _ := underlay.Choose(p.host, nil, underlay.Flags{}, underlay.Clues{}) // With none, there is less to check.
	for _, family := range subnet.Families {
		if choices[family].Valid() {
			p.Underlay = append(p.Underlay, status.Underlay{Family: family, Underlay: choices[family].Underlay})
		}
	}
}
