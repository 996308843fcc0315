package fastpath

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/pflag"

	"twill/internal/status"
	"twill/internal/subsystem"
)

// Section is the fast path's part of the status.
const Section = status.Section[Status]("fastPath")

// New returns the subsystem.
func New() subsystem.Subsystem { return &FastPath{layouts: make(chan layout, 1), reason: "starting"} }

// Name implements subsystem.Subsystem.
func (*FastPath) Name() string { return "fast path" }

// Flags implements subsystem.Subsystem.
func (f *FastPath) Flags(flags *pflag.FlagSet) {
	flags.Func("fast-path", "the eBPF fast path's `mode`: auto runs it wherever it can, and off removes it (default auto)", func(text string) error {
		mode := strings.ToLower(strings.TrimSpace(text))
		if mode != "auto" && mode != "off" {
			return errors.New("use auto or off")
		}
		f.options.Off = mode == "off"
		return nil
	})
}

// Start implements subsystem.Subsystem.
func (f *FastPath) Start(env subsystem.Env) (bool, error) {
	f.options.BPFDir, f.log, f.journal = env.BPFDir, env.Log, env.Journal
	ReportEndpoint.Handle(env.Control, func(context.Context, struct{}) (Report, error) { return f.Report() })
	if f.options.Off {
		f.reason = "turned off by --fast-path"
		f.log.Info("the fast path is off", "reason", f.reason)
	}
	return !f.options.Off, nil
}

// Status implements subsystem.Subsystem.
func (f *FastPath) Status() (status.Report, error) {
	s := f.summary()
	report, err := Section.Report(s)
	report.Rows = []status.Row{{Text: "fast path\t" + s.String()}}
	report.Metrics = []status.Metric{
		status.Bool("fast_path_on", "Whether the fast path is running.", s.On),
		status.Counter("fast_path_packets", "Packets that took the fast path.", s.Packets),
		status.Counter("fast_path_bytes", "Bytes that took the fast path.", s.Bytes),
		status.Counter("fast_path_wrapped", "Other packets that the fast path put in the tunnel, or took out of it.", s.Wrapped),
		status.Counter("fast_path_flows", "Flows admitted to the fast path.", s.Admitted),
		status.Counter("fast_path_table_full", "Times that a flow found no room on the fast path.", s.TableFull),
	}
	return report, err
}

// Remove implements subsystem.Subsystem.
func (*FastPath) Remove(_ context.Context, removal *subsystem.Removal) error {
	found, err := Remove(removal.BPFDir, removal.DryRun)
	for _, thing := range found {
		removal.Do(thing, func() error { return nil })
	}
	return err
}
