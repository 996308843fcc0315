package instance

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"twill/internal/atomicfile"
)

// recordFile says, in an instance's folders, whose it is. The copy in the state
// folder outlives a reboot, and that in /run is shared even if state folders are not.
const recordFile = "instance.json"

const turnDir = "starting"

// ErrRunning says that an agent holds this instance's lock.
var ErrRunning = errors.New("a twill agent is already running on this node; stop it first")

// An Identity is what an agent is known by. It keeps its number while either part stays.
type Identity struct {
	SubnetFile string `json:"subnetFile"`
	// Store names the cluster, or the etcd servers and prefix.
	Store string `json:"store"`
}

// A host is where the records are.
type host struct{ runDir, stateDir string }

// records returns the identities by number. One that cannot be read counts as none.
func (h host) records() map[int]Identity {
	found := map[int]Identity{}
	for n := 1; n <= Max; n++ {
		for _, dir := range []string{h.stateDir, h.runDir} {
			var id Identity
			if text, err := os.ReadFile(filepath.Join(dirOf(dir, n), recordFile)); err == nil && json.Unmarshal(text, &id) == nil && id.SubnetFile != "" {
				found[n] = id
			}
		}
	}
	return found
}

// find returns the lowest number whose identity matches, or 0. A free number has the zero one.
func find(records map[int]Identity, matches func(Identity) bool) int {
	for n := 1; n <= Max; n++ {
		if matches(records[n]) {
			return n
		}
	}
	return 0
}

// Claim makes this process the instance that an agent was before, or else a new one.
func Claim(stateDir string, id Identity) (err error) {
	number, err = host{SharedRunDir, stateDir}.claim(id)
	return err
}

func (h host) claim(id Identity) (n int, err error) {
	if id.SubnetFile, err = filepath.Abs(id.SubnetFile); err != nil {
		return 1, err
	}
	// Agents that start together take turns. Only root can open the folder, and so hold it.
	turn, err := h.lock(filepath.Join(h.runDir, turnDir), 0)
	if err != nil {
		return 1, err
	}
	defer turn.Close()
	records := h.records()
	n = cmp.Or(
		find(records, func(other Identity) bool { return other.SubnetFile == id.SubnetFile }),
		find(records, func(other Identity) bool { return other.Store == id.Store }),
		find(records, func(other Identity) bool { return other == Identity{} }))
	if n == 0 {
		return 1, fmt.Errorf("this host has %d agents already; run `twill uninstall --subnet-file` for one that is no longer needed", Max)
	}
	// A running agent's record must stay as it is.
	held, err := h.lock(dirOf(h.runDir, n), unix.LOCK_NB)
	if err != nil {
		return 1, err
	}
	defer held.Close()
	text, err := json.Marshal(id)
	if err != nil {
		return 1, err
	}
	// atomicfile would wait for the lock on the folder, which is held here.
	runErr := os.WriteFile(filepath.Join(dirOf(h.runDir, n), recordFile), text, 0o600)
	var stateErr error
	path := filepath.Join(dirOf(h.stateDir, n), recordFile)
	if saved, _ := os.ReadFile(path); !bytes.Equal(saved, text) { // What cannot be read is written anew.
		stateErr = atomicfile.Write(path, text, 0o600)
	}
	// One copy is enough, and a host's first agent starts even on full disks.
	if stateErr != nil && n > 1 {
		return n, runErr
	}
	return n, nil
}

// Select makes this process, a command, stand for the agent that writes a
// subnet file. On a host with one agent, that is the one whatever its file is.
func Select(stateDir, subnetFile string) (err error) {
	number, err = host{SharedRunDir, stateDir}.choose(subnetFile)
	return err
}

func (h host) choose(subnetFile string) (int, error) {
	subnetFile, err := filepath.Abs(subnetFile)
	records := h.records()
	if n := find(records, func(id Identity) bool { return id.SubnetFile == subnetFile }); n > 0 || err != nil {
		return max(n, 1), err
	}
	if len(records) <= 1 {
		return max(find(records, func(id Identity) bool { return id != Identity{} }), 1), nil
	}
	var files []string
	for _, id := range records {
		files = append(files, id.SubnetFile)
	}
	slices.Sort(files)
	return 1, fmt.Errorf("this host has several agents; choose one by its subnet file, with --subnet-file or FLANNELD_SUBNET_FILE: %s", strings.Join(files, ", "))
}

// Alone reports whether the host has no other instance, running or not.
func Alone(stateDir string) bool {
	records := host{SharedRunDir, stateDir}.records()
	delete(records, number)
	return len(records) == 0
}

// Lock makes the caller the only one to manage this instance, until ctx ends.
// Two would undo each other's work.
func Lock(ctx context.Context) error {
	held, err := host{runDir: SharedRunDir}.lock(RunDir(), unix.LOCK_NB)
	if err == nil {
		context.AfterFunc(ctx, func() { _ = held.Close() })
	}
	return err
}

func (h host) lock(dir string, flags int) (*os.File, error) {
	// Anyone may read subnet.env, beside twill's folder.
	if err := cmp.Or(os.MkdirAll(filepath.Dir(h.runDir), 0o755), os.MkdirAll(dir, 0o700)); err != nil {
		return nil, fmt.Errorf("%w; run twill as root", err)
	}
	file, err := os.Open(dir)
	if err != nil {
		return nil, fmt.Errorf("%w; run twill as root", err)
	}
	if unix.Flock(int(file.Fd()), unix.LOCK_EX|flags) != nil {
		return nil, errors.Join(ErrRunning, file.Close())
	}
	return file, nil
}

// Forget removes this instance's records, and its folders unless they hold
// something of another's or are mount points.
func Forget(ownStateDir string) error {
	var errs error
	for _, dir := range []string{ownStateDir, RunDir()} {
		if err := os.Remove(filepath.Join(dir, recordFile)); !errors.Is(err, fs.ErrNotExist) {
			errs = errors.Join(errs, err)
		}
	}
	sharedStateDir := ownStateDir
	if number > 1 {
		sharedStateDir = filepath.Dir(ownStateDir)
	}
	for _, dir := range []string{ownStateDir, sharedStateDir, filepath.Join(SharedRunDir, turnDir), RunDir(), SharedRunDir, filepath.Dir(SharedRunDir)} {
		_ = os.Remove(dir)
	}
	return errs
}
