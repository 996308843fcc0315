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
	"twill/internal/finding"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/ops/install"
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

// nodeState is what is known of the node before any check.
type nodeState struct{ subsystem.Examination }

// Examine checks the node and its way to its peers.
func Examine(ctx context.Context, options Options) (finding.Report, error) {
	n, err := readNode(ctx, options)
	if err != nil {
		return nil, err
	}
	return n.examine(ctx, options), nil
}

func (n *nodeState) examine(ctx context.Context, options Options) finding.Report {
	report := finding.Report{n.checkAgent()}
	for _, s := range options.Subsystems {
		report = append(report, s.Check(ctx, &n.Examination)...)
	}
	report = append(report, install.Check(ctx, &n.Examination), checkConntrack())
	if len(n.Subnets) > 0 {
		report = append(report, n.checkOverlap(), n.checkMTU())
	}
	if n.Backend != "" {
		report = append(report, n.checkLeases(), n.checkPeers(ctx, options.MaxPeers))
	}
	return report
}

func readNode(ctx context.Context, options Options) (*nodeState, error) {
	n := &nodeState{subsystem.Examination{Paths: options.Paths}}
	k, err := kernel.Open(journal.New(slog.Default()))
	if err != nil {
		return nil, err
	}
	defer k.Close()
	if err := k.Refresh(); err != nil {
		return nil, err
	}
	n.Host = k.Host()

	n.Status, err = status.Endpoint.Call(ctx, status.Request{Peers: true})
	if errors.Is(err, control.ErrNoAgent) || errors.Is(err, control.ErrStuck) {
		n.NoAgent = err
		n.reconstruct()
		return n, nil
	}
	return n, err
}

// reconstruct learns what it can from what the last agent left.
func (n *nodeState) reconstruct() {
	text, _ := os.ReadFile(n.SubnetFile)
	env, _ := subnet.ParseEnv(text) // install.Check says what is wrong with it.
	n.Networks, n.MTU = env.Networks, env.MTU
	for _, gateway := range env.Gateways {
		if gateway.IsValid() {
			n.Subnets = append(n.Subnets, status.SubnetOf(gateway.Masked()))
		}
	}
	for _, link := range n.Host.Interfaces {
		if vxlan, ok := link.Link.(*netlink.Vxlan); ok && kernel.IsOverlay(link.Name) {
			n.Tunnels = append(n.Tunnels, model.Tunnel{
				Family: subnet.FamilyOf(kernel.Addr(vxlan.SrcAddr)), Device: link.Name, Protocol: unix.IPPROTO_UDP, Port: uint16(vxlan.Port),
			})
		}
	}
	choices, _ := underlay.Choose(n.Host, nil, underlay.Flags{}, underlay.Clues{}) // With none, there is less to check.
	for _, family := range subnet.Families {
		if choices[family].Valid() {
			n.Underlay = append(n.Underlay, status.Underlay{Family: family, Underlay: choices[family].Underlay})
		}
	}
}
