// Package xtables works on the host's iptables, in both its flavours. Looking
// at whether a chain exists or has changed starts no process; all else does.
package xtables

import (
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-iptables/iptables"
	"github.com/google/nftables"

	"twill/internal/backoff"
	"twill/internal/linux/nft"
	"twill/subnet"
)

// lockWait is how many seconds a legacy command waits for another program's.
const lockWait = 5

// RetryPace is the pace for a job that runs iptables. It is slow, since each try starts processes.
var RetryPace = backoff.Backoff{Min: time.Second, Max: time.Minute}

// LegacyInterval is how often to read a chain that a Watch does not cover in legacy iptables.
const LegacyInterval = 30 * time.Second

// ErrNoProgram says that the kernel has rules for which the host has no program.
var ErrNoProgram = errors.New("is not installed")

// A Flavor is one of the kernel's four independent sets of iptables rules.
type Flavor struct {
	Family subnet.Family
	// Legacy rules are in x_tables, and the others in nftables.
	Legacy bool
}

// Flavors lists every Flavor, to range over.
var Flavors = [...]Flavor{{subnet.IPv4, false}, {subnet.IPv6, false}, {subnet.IPv4, true}, {subnet.IPv6, true}}

// String returns the name of the flavour's program.
func (f Flavor) String() string {
	if f.Legacy {
		return f.plainName() + "-legacy"
	}
	return f.plainName() + "-nft"
}

func (f Flavor) plainName() string { return [...]string{"iptables", "ip6tables"}[f.Family] }

// Table names the nftables table that holds one of the flavour's, unless it is Legacy.
func (f Flavor) Table(name string) nft.ID { return nft.ID{Family: nft.FamilyOf(f.Family), Name: name} }

// Has reports whether the host uses a built-in chain. Ask before any command,
// because even listing a legacy table creates it.
func (f Flavor) Has(conn *nft.Conn, table, chain string) (bool, error) {
	if f.Legacy {
		return hasLegacyTable(f.Family, table)
	}
	found, err := f.findChain(conn, table, chain)
	return found != nil, err
}

func (f Flavor) findChain(conn *nft.Conn, table, chain string) (found *nftables.Chain, err error) {
	err = conn.Do(func(c *nftables.Conn) error {
		found, err = c.ListChain(&nftables.Table{Family: nftables.TableFamily(nft.FamilyOf(f.Family)), Name: table}, chain)
		return err
	})
	if nft.IsMissing(err) {
		return nil, nil
	}
	return found, err
}

func hasLegacyTable(family subnet.Family, table string) (bool, error) {
	names, err := legacyTableNames(family)
	return slices.Contains(names, table), err
}

// A Program runs one flavour's commands.
type Program struct {
	Flavor
	*iptables.IPTables
}

// Open finds the flavour's program.
func (f Flavor) Open() (*Program, error) {
	path, err := f.findProgram()
	if err != nil {
		return nil, err
	}
	protocol := [...]iptables.Protocol{iptables.ProtocolIPv4, iptables.ProtocolIPv6}[f.Family]
	commands, err := iptables.New(iptables.IPFamily(protocol), iptables.Path(path), iptables.Timeout(lockWait))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &Program{f, commands}, nil
}

func (f Flavor) findProgram() (string, error) {
	if path, err := exec.LookPath(f.String()); err == nil {
		return path, nil
	}
	// A distribution that ships one flavour gives it the plain name.
	if version, err := exec.Command(f.plainName(), "--version").Output(); err == nil && strings.Contains(string(version), "nf_tables") != f.Legacy {
		return f.plainName(), nil
	}
	return "", fmt.Errorf("%s %w", f, ErrNoProgram)
}

// IsKubelets reports whether the kubelet has marked this flavour as the one that it uses.
func (p *Program) IsKubelets(conn *nft.Conn) bool {
	const table, hint = "mangle", "KUBE-IPTABLES-HINT"
	marked, _ := p.Has(conn, table, hint) // What cannot be read gives no hint.
	if marked && p.Legacy {
		marked, _ = p.ChainExists(table, hint)
	}
	return marked
}

// Read lists a chain.
func (p *Program) Read(table, chain string) (Chain, error) {
	lines, err := p.List(table, chain)
	return ParseChain(lines), err
}

// ReadIfExists lists a chain that need not exist.
func (p *Program) ReadIfExists(table, chain string) (found Chain, exists bool, err error) {
	if exists, err = p.ChainExists(table, chain); exists {
		found, err = p.Read(table, chain)
	}
	return found, exists, err
}

// DeleteFunc deletes those of a chain's rules that match, from the last to the first.
func (p *Program) DeleteFunc(table, chain string, rules []Rule, matches func(Rule) bool) error {
	for _, rule := range slices.Backward(rules) {
		if matches(rule) {
			if err := p.Delete(table, chain, rule...); err != nil {
				return err
			}
		}
	}
	return nil
}

// Reader returns a way to follow jumps through a table.
func (p *Program) Reader(table string) Reader {
	read := map[string]Chain{}
	return func(name string) (Chain, error) {
		if chain, known := read[name]; known {
			return chain, nil
		}
		chain, err := p.Read(table, name)
		if err == nil {
			read[name] = chain
		}
		return chain, err
	}
}

// EachProgram calls use for each flavour in which the host has a built-in chain.
// It skips one whose program is missing, since no rules were written with that.
func EachProgram(conn *nft.Conn, table, chain string, use func(*Program) error) error {
	var errs error
	for _, flavor := range Flavors {
		exists, err := flavor.Has(conn, table, chain)
		if exists {
			var program *Program
			if program, err = flavor.Open(); err == nil {
				err = use(program)
			}
		}
		if !errors.Is(err, ErrNoProgram) {
			errs = errors.Join(errs, err)
		}
	}
	return errs
}

// Families says in which families, of either flavour, a built-in chain has a rule that matches.
func Families(conn *nft.Conn, table, chain string, matches func(Rule) bool) (present [2]bool, err error) {
	err = EachProgram(conn, table, chain, func(program *Program) error {
		found, err := program.Read(table, chain)
		present[program.Family] = present[program.Family] || slices.ContainsFunc(found.Rules, matches)
		return err
	})
	return present, err
}
