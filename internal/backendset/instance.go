package backendset

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"time"

	"twill/backend"
	"twill/backend/catalog"
	"twill/internal/job"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// A spec is all that a backend is made from.
type spec struct {
	Type    string
	Options json.RawMessage `json:",omitempty"`
	// Interim asks for the form that backend.Replacer describes.
	Interim bool `json:",omitempty"`
}

func specOf(config *subnet.Config) spec {
	return spec{Type: config.BackendType, Options: compact(config.BackendOptions)}
}

func compact(options json.RawMessage) json.RawMessage {
	var buffer bytes.Buffer
	if json.Compact(&buffer, options) != nil {
		return nil // There are none.
	}
	return buffer.Bytes()
}

func (s spec) equal(other spec) bool {
	return s.Type == other.Type && s.Interim == other.Interim && bytes.Equal(s.Options, other.Options)
}

// An instance is one backend with one set of options.
type instance struct {
	backend.Backend
	spec      spec
	format    backend.Format
	encrypted bool

	// plan is the latest. Before the first, it has only the data that was published.
	plan    model.NodePlan
	planned bool
	mtu     mtuState
	// ready says that the node can receive by this backend.
	ready bool
	// idle says that the kernel sends to no peer by it.
	idle bool
	// shared says that it runs only for a peer that is replacing its own.
	shared bool
	// unusedSince is when it last carried packets, closingSince when peers were
	// told so, and closeBy when it closes regardless.
	unusedSince, closingSince, closeBy time.Time

	// The rest is for a Stateful backend.
	jobs    *job.Runner
	endJobs context.CancelFunc
	// peers are those that it was told of. It is nil before the first Sync.
	peers   map[model.PeerKey]*model.Peer
	learned map[kernel.Route]struct{}
	// working says that its last Sync left nothing to wait for.
	working bool
}

// newInstance touches nothing.
func newInstance(s spec, source string) (*instance, []string, error) {
	made, warnings, err := catalog.New(&subnet.Config{Source: source, BackendType: s.Type, BackendOptions: s.Options})
	if err != nil {
		return nil, nil, err
	}
	if replacer, ok := made.(backend.Replacer); ok && s.Interim {
		made = replacer.Interim()
	}
	b := &instance{Backend: made, spec: s, encrypted: catalog.Encrypts(s.Type), learned: map[kernel.Route]struct{}{}}
	if formatter, ok := made.(backend.Formatter); ok {
		b.format = formatter.Format()
	}
	b.format.Type, b.format.Interim = s.Type, s.Interim
	return b, warnings, nil
}

func (b *instance) closing() bool { return !b.closingSince.IsZero() }

func (b *instance) start(env subsystem.Env) error {
	stateful, ok := b.Backend.(backend.Stateful)
	if !ok {
		return nil
	}
	b.jobs, b.endJobs = env.Jobs.Child()
	env.Jobs = b.jobs
	if _, err := stateful.Start(env); err != nil {
		b.stop()
		return err
	}
	b.jobs.New().Submit(func(ctx context.Context) error { return stateful.Watch(ctx, b.jobs.Wake) })
	return nil
}

func (b *instance) stop() {
	if b.endJobs != nil {
		b.endJobs()
	}
}

// remove is stop, for the last backend of its type.
func (b *instance) remove(env subsystem.Env) {
	stateful, ok := b.Backend.(backend.Stateful)
	if !ok {
		return
	}
	b.jobs.New().Submit(func(ctx context.Context) error {
		defer b.stop()
		removal := &subsystem.Removal{Paths: env.Paths, Nftables: env.Nftables}
		if err := errors.Join(stateful.Remove(ctx, removal), removal.Finish()); err != nil {
			env.Log.Warn("the old backend left something behind", "error", err)
		}
		return nil
	})
}

// conflicts reports whether b can neither run beside another nor take its place.
func (b *instance) conflicts(other *instance) bool {
	replacer, ok := b.Backend.(backend.Replacer)
	return ok && b != other && replacer.Conflicts(other.Backend)
}
