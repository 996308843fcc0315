package enforcer

import (
	"encoding/json"
	"fmt"
	"path/filepath"

	"twill/internal/atomicfile"
	"twill/internal/smallfile"
)

const (
	// savedFile is in the state folder.
	savedFile    = "policy.json"
	savedVersion = 1
)

// saved says whether the cluster had policies when the node last knew. A reboot
// takes the rules with it, and the API server may then be out of reach.
type saved struct {
	Version  int  `json:"version"`
	Policies bool `json:"policies"`
}

func (s saved) known() bool { return s.Version == savedVersion }

// loadSaved returns an unknown state for a file that cannot be read.
func loadSaved(stateDir string) saved {
	s, _, _ := smallfile.ReadJSON[saved](filepath.Join(stateDir, savedFile))
	return s
}

// save writes what the node knows, if that is new.
func (s *saved) save(stateDir string, policies bool) error {
	next := saved{Version: savedVersion, Policies: policies}
	if *s == next {
		return nil
	}
	text, err := json.Marshal(next)
	if err == nil {
		err = atomicfile.Write(filepath.Join(stateDir, savedFile), text, 0o600)
	}
	if err != nil {
		return fmt.Errorf("%w; make it writable, or point --state-dir at a folder that is", err)
	}
	*s = next
	return nil
}
