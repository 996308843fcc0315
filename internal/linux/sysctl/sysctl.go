// Package sysctl reads and writes the kernel's settings, and keeps on those that pods depend on.
package sysctl

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"twill/internal/journal"
	"twill/internal/smallfile"
)

// Switches, by family, as paths under /proc/sys.
var (
	// Forwarding lets the node route for its pods.
	Forwarding = [2]string{"net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding"}
	// BridgeFiltering shows every bridge's frames to the IP hooks. It exists once br_netfilter is loaded.
	BridgeFiltering = [2]string{"net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"}
)

var errNoBridgeFiltering = errors.New("the br_netfilter module is not loaded, so Services and policies fail between pods on one node; " +
	"run `modprobe br_netfilter` on the node, and list it in /etc/modules-load.d")

// A Dir is a folder where /proc/sys is mounted.
type Dir string

// Proc is the usual one, which a container may not write.
const Proc Dir = "/proc/sys"

// Read returns a setting, given as a path.
func (d Dir) Read(name string) (string, error) {
	value, err := smallfile.Read(filepath.Join(string(d), name))
	return string(bytes.TrimSpace(value)), err
}

// Write changes a setting.
func (d Dir) Write(name, value string) error {
	return os.WriteFile(filepath.Join(string(d), name), []byte(value), 0o600)
}

// IsOn reads a switch.
func (d Dir) IsOn(name string) (bool, error) {
	value, err := smallfile.Read(filepath.Join(string(d), name))
	return isOn(name, value, err)
}

func isOn(name string, value []byte, err error) (bool, error) {
	switch {
	case errors.Is(err, fs.ErrNotExist) && strings.HasPrefix(name, "net/bridge/"):
		return false, errNoBridgeFiltering
	case err != nil:
		return false, fmt.Errorf("%w; check that the kernel has this family, and --sysctl-dir", err)
	}
	return string(bytes.TrimSpace(value)) != "0", nil
}

func dotted(name string) string { return strings.ReplaceAll(name, "/", ".") }

// SwitchedOff returns the error for a switch that is off.
func SwitchedOff(name string) error {
	return fmt.Errorf("%s is off; run `sysctl -w %[1]s=1` on the node, and keep it in /etc/sysctl.d", dotted(name))
}

// Switches turns switches on, and counts it as a repair if one was on before.
type Switches struct {
	Dir
	journal *journal.Journal
	seenOn  map[string]bool
	files   map[string]*smallfile.Polled
}

// NewSwitches returns Switches that have seen none.
func NewSwitches(dir string, j *journal.Journal) *Switches {
	return &Switches{Dir: Dir(dir), journal: j, seenOn: map[string]bool{}, files: map[string]*smallfile.Polled{}}
}

// IsOn is Dir.IsOn for a switch that is read on every heartbeat.
func (s *Switches) IsOn(name string) (bool, error) {
	if s.files[name] == nil {
		s.files[name] = &smallfile.Polled{Path: filepath.Join(string(s.Dir), name)}
	}
	value, err := s.files[name].Read()
	return isOn(name, value, err)
}

// WasOn reports whether TurnOn has ever succeeded for a switch.
func (s *Switches) WasOn(name string) bool { return s.seenOn[name] }

// TurnOn turns a switch on, if it is off.
func (s *Switches) TurnOn(name string) error {
	on, err := s.IsOn(name)
	if err != nil {
		return err
	}
	if !on {
		if !s.journal.MayRepair("sysctl", dotted(name)) {
			return journal.ErrBackingOff
		}
		if err := s.Write(name, "1"); err != nil {
			return fmt.Errorf("%w (twill tried: %w)", SwitchedOff(name), err)
		}
		if s.seenOn[name] {
			s.journal.Repaired("sysctl", dotted(name), "turned off")
		}
	}
	s.seenOn[name] = true
	return nil
}
