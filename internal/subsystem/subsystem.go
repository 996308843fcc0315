// Package subsystem is the contract between the agent and each part of the node
// that it keeps. The packages beneath it are those parts; cmd/agent lists them.
package subsystem

import (
	"context"
	"errors"
	"log/slog"
	"net/http"

	"github.com/spf13/pflag"

	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/kubewatch"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/status"
)

// A Subsystem keeps one part of the node in step with the plan. Embed Base, and
// write only the methods that the part needs.
type Subsystem interface {
	// Name is the subject under which its errors are reported.
	Name() string
	// Flags declares its settings on the agent's command line.
	Flags(flags *pflag.FlagSet)

	// Start reads what an earlier agent left, and changes nothing. If the
	// subsystem is off, the agent calls Remove in place of Watch and Sync.
	Start(env Env) (on bool, err error)
	// Watch only observes, until ctx ends, and calls wake when Sync has work. An
	// error ends the agent, so it must outlast outages.
	Watch(ctx context.Context, wake func()) error
	// Sync is called on every pass once the node has a plan. It never blocks, since
	// slow work goes to jobs, and costs next to nothing when nothing changed.
	//
	// An error makes the node unready. It is reported as a problem unless it wraps
	// journal.ErrWaiting or journal.ErrBackingOff. See also HoldPods.
	Sync(pass *model.Pass) error
	// Status feeds `twill status`, its JSON and the metrics. It is called between
	// passes, also while the subsystem is off.
	Status() (status.Report, error)

	// Check is its part of `twill doctor`, which does not call Start.
	Check(ctx context.Context, node *Examination) []status.Check
	// Remove takes away all that it made, both for "off" and for `twill
	// uninstall`, which does not call Start. It may block.
	Remove(ctx context.Context, removal *Removal) error
}

// Paths says where the node's files are.
type Paths struct {
	SubnetFile, StateDir, SysctlDir, BPFDir string
	// CNIBinDir and CNIConfDir are known only to doctor and uninstall.
	CNIBinDir, CNIConfDir string
}

// Env is what a subsystem gets from the agent.
type Env struct {
	Paths
	Log     *slog.Logger
	Journal *journal.Journal
	Jobs    *job.Runner
	// Nftables is the one connection. The agent reads its events.
	Nftables *nft.Conn
	// Watches is nil unless the store is Kubernetes.
	Watches *kubewatch.Hub

	// Control is served on the socket that twill's commands ask. Its handlers run
	// beside the loop, and reach the loop's state through Inspect.
	Control *http.ServeMux
	// Inspect runs look between two passes. It fails only if ctx ends first.
	Inspect func(ctx context.Context, look func(last *model.Pass)) error
}

type holdError struct{ error }

func (e holdError) Unwrap() error { return e.error }

// HoldPods marks an error of Sync's as one under which no pod should start. A
// node that has no subnet.env then gets none. Nil stays nil.
func HoldPods(err error) error {
	if err == nil {
		return nil
	}
	return holdError{err}
}

// HoldsPods reports whether HoldPods marked an error.
func HoldsPods(err error) bool { return errors.As(err, new(holdError)) }
