package backendset

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"twill/backend"
	"twill/backend/catalog"
	"twill/backend/vxlan"
	"twill/internal/atomicfile"
)

const (
	// File is in the state folder. It exists only while the node runs anything but
	// the configured backend.
	File         = "backends.json"
	stateVersion = 1
)

func statePath(dir string) string { return filepath.Join(dir, File) }

type stateFile struct {
	path string
	// exists and generation describe what is on disk. Stale says that a pair has moved since.
	exists, stale bool
	generation    int
}

// savedState is the format of the file.
type savedState struct {
	Version  int
	Backends []savedBackend
}

type savedBackend struct {
	spec
	Head  bool `json:",omitempty"`
	Ready bool `json:",omitempty"`
	// Peers are those that the node sends to by it.
	Peers []string `json:",omitempty"`
}

// save keeps the file in step with the set.
func (s *Set) save() error {
	f := &s.file
	if len(s.running) == 1 && s.head.spec.equal(specOf(s.config)) {
		if f.exists {
			if err := os.Remove(f.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		f.exists = false
		return nil
	}
	if f.exists && !f.stale && f.generation == s.generation {
		return nil
	}
	state := savedState{Version: stateVersion}
	for _, b := range s.running {
		saved := savedBackend{spec: b.spec, Head: b == s.head, Ready: b.ready}
		for name, p := range s.pairs {
			if p.via == b.format {
				saved.Peers = append(saved.Peers, name)
			}
		}
		slices.Sort(saved.Peers)
		state.Backends = append(state.Backends, saved)
	}
	text, err := json.Marshal(state)
	if err == nil {
		err = atomicfile.Write(f.path, text, 0o600)
	}
	if err != nil {
		return fmt.Errorf("%w; make it writable, or the change of backend will not outlast a restart", err)
	}
	f.exists, f.stale, f.generation = true, false, s.generation
	return nil
}

func (f *stateFile) load() ([]savedBackend, error) {
	text, err := os.ReadFile(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	f.exists = true
	var state savedState
	if err == nil {
		err = json.Unmarshal(text, &state)
	}
	if err == nil && state.Version != stateVersion {
		err = fmt.Errorf("its format is version %d, and this release reads version %d", state.Version, stateVersion)
	}
	if err != nil {
		return nil, err
	}
	return state.Backends, nil
}

// restore starts the backends that the node ran last.
func (s *Set) restore(in Inputs) {
	saved, err := s.file.load()
	if err != nil {
		s.env.Log.Warn("ignoring the saved change of backend", "file", s.file.path, "error", err)
	}
	own := in.Found.Lease
	// Another agent, such as Flannel, may have run since the file was written.
	if own.Backend != "" && !slices.ContainsFunc(saved, func(b savedBackend) bool { return b.Type == own.Backend }) {
		saved = nil
	}
	if last, known := lastSpec(in); len(saved) == 0 && known {
		saved = []savedBackend{{spec: last, Head: true, Ready: true}}
	}
	offers := parseOffers(own)
	for _, one := range saved {
		b, _, err := newInstance(one.spec, s.file.path)
		if err == nil {
			err = b.start(s.env)
		}
		if err != nil {
			s.env.Log.Warn("cannot keep the old backend during the change", "error", err)
			continue
		}
		if i := slices.IndexFunc(offers, func(o offer) bool { return o.Format == b.format }); i >= 0 {
			// A limit on sending is not kept, so a restart ends the wait for peers that stay smaller for good.
			b.plan.Data, b.mtu.planned.ReceiveMTU = offers[i].Data, offers[i].ReceiveMTU
		} else if len(s.running) == 0 && own.Runs(b.format.Type) == b.format.Type {
			b.plan.Data = [2]string{own.Endpoints[0].Data, own.Endpoints[1].Data}
		}
		if b.ready, s.running = one.Ready, append(s.running, b); one.Head || s.head == nil {
			s.head = b
		}
		for _, name := range one.Peers {
			s.pairs[name] = &pair{via: b.format}
		}
	}
	if len(s.running) == 1 {
		clear(s.pairs)
		s.head.ready = true
	}
	s.changed()
}

// lastSpec returns the one backend that the node ran, as far as its lease, its
// devices and the last configuration tell.
func lastSpec(in Inputs) (last spec, known bool) {
	configured := specOf(in.Config)
	if in.Last != nil {
		last = specOf(in.Last)
	}
	runs := cmp.Or(in.Found.Lease.Runs(configured.Type), last.Type)
	if runs != last.Type {
		last = spec{Type: runs}
	}
	if runs == configured.Type {
		// Options that peers don't depend on need no old backend.
		made, _, err := newInstance(configured, "")
		if err != nil {
			return last, true
		}
		if _, matter := made.Backend.(backend.Formatter); !matter || in.Last == nil || in.Last.BackendType != runs {
			last = configured
		}
	}
	// VXLAN's lease and device say more than a configuration that may be stale.
	if made, _, err := newInstance(last, ""); err == nil && runs == "vxlan" {
		live, actual := vxlan.FormatOf(in.Found.Lease, in.Found.Host), made.format
		if actual.VNI, actual.Port = cmp.Or(live.VNI, actual.VNI), cmp.Or(live.Port, actual.Port); actual != made.format {
			last.Options, _ = catalog.Options(actual, last.Options)
		}
	}
	return last, runs != ""
}
