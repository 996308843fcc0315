// Package doctor finds why a node's pod network is broken. It asks the agent,
// reads the kernel and pings peers, and changes nothing.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/control"
	"twill/internal/journal"
	"twill/internal/kernel"
	"twill/internal/status"
	"twill/internal/underlay"
	"twill/subnet"
)

// Options says where to look, and how far.
type Options struct {
	SubnetFile, ConfDir, BinDir string
	// MaxPeers bounds the pings, each of which takes room in the neighbour table.
	MaxPeers int
}

// A Report is a list of checks, or of a packet's steps.
type Report []Result

// A Result is how one check or step went.
type Result struct {
	Check string `json:"check"`
	// Found says what was seen, where there is no fault.
	Found string `json:"found,omitempty"`
	// Faults each give a cause and its cure.
	Faults []string `json:"faults,omitempty"`
	// Peers lists, for each fault that pings found, all the peers that have it.
	Peers [][]string `json:"peers,omitempty"`
}

// shownFaults is how many faults of one check are printed.
const shownFaults = 8

func result(check, found string, faults ...string) Result {
	if len(faults) > 0 {
		found = ""
	}
	return Result{Check: check, Found: found, Faults: faults}
}

func fault(check, format string, args ...any) Result {
	return result(check, "", fmt.Sprintf(format, args...))
}

// Healthy reports whether no check found a fault.
func (r Report) Healthy() bool {
	for _, result := range r {
		if len(result.Faults) > 0 {
			return false
		}
	}
	return true
}

// Print writes the report for people, in tab-separated columns.
func (r Report) Print(w io.Writer) {
	for _, result := range r {
		if len(result.Faults) == 0 {
			fmt.Fprintf(w, "ok\t%s\t%s\n", result.Check, result.Found)
		}
		for i, fault := range result.Faults {
			if i == shownFaults {
				fmt.Fprintf(w, "FAULT\t%s\tand %d more; --json lists them\n", result.Check, len(result.Faults)-i)
				break
			}
			fmt.Fprintf(w, "FAULT\t%s\t%s\n", result.Check, strings.ReplaceAll(fault, "\n", "; "))
		}
	}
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
	report := Report{p.checkAgent(), p.checkSwitches(), p.checkPlugin(), checkConntrack()}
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
			p.Tunnels = append(p.Tunnels, backend.Tunnel{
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
