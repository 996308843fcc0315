// Package subnetenv keeps subnet.env, from which the plugin attaches pods.
package subnetenv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"twill/internal/atomicfile"
	"twill/internal/journal"
	"twill/internal/model"
	"twill/internal/smallfile"
	"twill/internal/subsystem"
	"twill/subnet"
)

type subnetEnv struct {
	subsystem.Base
	masquerades func() bool

	path    string
	journal *journal.Journal
	poll    subsystem.Poll
	written []byte
}

// New returns the subsystem. It belongs after all that can hold pods back.
// Masquerades says whether the agent does, so that the plugin need not.
func New(masquerades func() bool) subsystem.Subsystem { return &subnetEnv{masquerades: masquerades} }

func (*subnetEnv) Name() string { return "subnet.env" }

func (s *subnetEnv) Start(env subsystem.Env) (bool, error) {
	s.path, s.journal = env.SubnetFile, env.Journal
	return true, nil
}

func (s *subnetEnv) Sync(pass *model.Pass) error { return s.poll.Do(pass, s.write) }

func (s *subnetEnv) write(pass *model.Pass) error {
	if pass.Unleased {
		// The subnet may be another node's by now, so new pods must wait.
		s.written = nil
		if err := os.Remove(s.path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	if s.written == nil && pass.HeldBy != "" {
		return fmt.Errorf("%w for %s, so that no pod starts without it", journal.ErrWaiting, pass.HeldBy)
	}
	env := subnet.Env{Networks: pass.Node.Networks, MTU: pass.Plan.MTU, Masquerade: s.masquerades()}
	for _, family := range pass.Node.Families() {
		env.Gateways[family] = subnet.Gateway(pass.Node.Subnets[family])
	}
	content := env.Marshal()
	if found, _ := smallfile.Read(s.path); !bytes.Equal(found, content) {
		repair := bytes.Equal(s.written, content)
		if repair && !s.journal.MayRepair("file", s.path) {
			return journal.ErrBackingOff
		}
		if err := atomicfile.Write(s.path, content, 0o644); err != nil {
			return fmt.Errorf("%w; make it writable, or point --subnet-file elsewhere", err)
		}
		if repair {
			s.journal.Repaired("file", s.path, "missing or changed")
		}
	}
	s.written = content
	return nil
}

func (*subnetEnv) Remove(_ context.Context, removal *subsystem.Removal) error {
	if !removal.ToFlannel {
		removal.Files(removal.SubnetFile)
	}
	return nil
}
