package agent

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"twill/backend"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/smallfile"
	"twill/subnet"
)

// sysctls keeps on the kernel's switches that pods depend on.
type sysctls struct {
	dir     string
	journal *journal.Journal
	seenOn  map[string]bool
}

func (a *Agent) sysctlStage() stage {
	s := &sysctls{dir: a.options.SysctlDir, journal: a.journal, seenOn: map[string]bool{}}
	return polled(s.sync)
}

func (s *sysctls) sync(pass *backend.Pass) error {
	var err error
	for _, family := range pass.Node.Families() {
		if family == subnet.IPv6 && !s.seenOn[kernel.Forwarding[family]] {
			s.keepAdvertisedRoutes(pass)
		}
		err = cmp.Or(err, s.turnOn(kernel.Forwarding[family]))
		bridgeErr := s.turnOn(kernel.BridgeFiltering[family])
		if errors.Is(bridgeErr, fs.ErrNotExist) {
			bridgeErr = kernel.ErrNoBridgeFiltering
		}
		err = cmp.Or(err, bridgeErr)
	}
	return err
}

// keepAdvertisedRoutes runs before IPv6 forwarding is turned on, because that
// drops default routes learned from routers unless accept_ra is 2.
func (s *sysctls) keepAdvertisedRoutes(pass *backend.Pass) {
	if on, err := s.read(kernel.Forwarding[subnet.IPv6]); err != nil || on != "0" {
		return
	}
	for _, route := range pass.Host.Routes {
		name := "net/ipv6/conf/" + route.Link + "/accept_ra"
		if route.Dst.Bits() == 0 && route.Dst.Addr().Is6() {
			if accept, _ := s.read(name); accept == "1" {
				_ = s.write(name, "2") // If this fails, so does turning forwarding on, which is reported.
			}
		}
	}
}

func (s *sysctls) turnOn(name string) error {
	value, err := s.read(name)
	if err != nil {
		return fmt.Errorf("%w; check that the kernel has this family, and --sysctl-dir", err)
	}
	if value == "0" {
		dotted := strings.ReplaceAll(name, "/", ".")
		if !s.journal.MayRepair("sysctl", dotted) {
			return journal.ErrBackingOff
		}
		if err := s.write(name, "1"); err != nil {
			return fmt.Errorf("%w (twill tried: %w)", kernel.SwitchedOff(name), err)
		}
		if s.seenOn[name] {
			s.journal.Repaired("sysctl", dotted, "turned off")
		}
	}
	s.seenOn[name] = true
	return nil
}

func (s *sysctls) read(name string) (string, error) {
	value, err := smallfile.Read(filepath.Join(s.dir, name))
	return string(bytes.TrimSpace(value)), err
}

func (s *sysctls) write(name, value string) error {
	return os.WriteFile(filepath.Join(s.dir, name), []byte(value), 0o600)
}
