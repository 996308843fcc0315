package enforcer

import (
	"encoding/json"
	"fmt"
	"path/filepath"

	"twill/internal/atomicfile"
	"twill/internal/smallfile"
)

const (
	// MemoryFile is in the state folder.
	MemoryFile    = "policy.json"
	memoryVersion = 1
)

// memory says whether the cluster had policies when the node last knew. A reboot
// takes the rules with it, and the API server may then be out of reach.
type memory struct {
	Version  int  `json:"version"`
	Policies bool `json:"policies"`
}

func (m memory) known() bool { return m.Version == memoryVersion }

// recall returns an unknown memory for a file that cannot be read.
func recall(stateDir string) memory {
	m, _, _ := smallfile.ReadJSON[memory](filepath.Join(stateDir, MemoryFile))
	return m
}

// remember saves what the node knows, if that is new.
func (m *memory) remember(stateDir string, policies bool) error {
	next := memory{Version: memoryVersion, Policies: policies}
	if *m == next {
		return nil
	}
	text, err := json.Marshal(next)
	if err == nil {
		err = atomicfile.Write(filepath.Join(stateDir, MemoryFile), text, 0o600)
	}
	if err != nil {
		return fmt.Errorf("%w; make it writable, or point --state-dir at a folder that is", err)
	}
	*m = next
	return nil
}
