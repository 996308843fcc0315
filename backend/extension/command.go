package extension

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"time"

	"twill/subnet"
)

const (
	commandTimeout = time.Minute
	// maxOutput is more than belongs in a lease that every node holds.
	maxOutput = 32 << 10
	// outputGrace is how long to read from what a command left running.
	outputGrace = time.Second
)

// A command is one of the operator's scripts. Messages name it by its key,
// because its text may hold a secret.
type command struct {
	key, script string
	// dir, if set, is its working directory and its TMPDIR.
	dir string
}

var firstWord = regexp.MustCompile(`^\s*(\w[\w./-]*|/[\w./-]+)(\s|$)`)

// Programs returns the program that each of the commands starts with, where a plain word names it.
func Programs(options *subnet.Keys) (programs []string) {
	for _, c := range newExtension(options).commands() {
		if match := firstWord.FindStringSubmatch(c.script); match != nil {
			programs = append(programs, match[1])
		}
	}
	return programs
}

func readCommand(options *subnet.Keys, key string) command {
	c := command{key: "Backend." + key}
	subnet.Get(options, key, &c.script)
	c.script = strings.ReplaceAll(c.script, "\r\n", "\n")
	return c
}

// A subject is the node that a command is about. It reaches the command as
// environment and standard input, and never as part of the script.
type subject struct {
	Subnets   [2]netip.Prefix
	PublicIPs [2]netip.Addr
	// Data is the output of the node's PreStartupCommand.
	Data string
}

func (s subject) environment(networks subnet.Networks) []string {
	var environment []string
	for family, names := range [2][3]string{{"NETWORK", "SUBNET", "PUBLIC_IP"}, {"IPV6NETWORK", "IPV6SUBNET", "PUBLIC_IPV6"}} {
		// These marshal to nothing where the family is not in use.
		podSubnet, _ := s.Subnets[family].MarshalText()
		publicIP, _ := s.PublicIPs[family].MarshalText()
		environment = append(environment,
			names[0]+"="+networks.Of(subnet.Family(family)).String(), names[1]+"="+string(podSubnet), names[2]+"="+string(publicIP))
	}
	return environment
}

// run returns the command's standard output. A command that was not given succeeds.
func (c command) run(ctx context.Context, networks subnet.Networks, about subject) (*output, error) {
	var stdout, stderr output
	if c.script == "" {
		return &stdout, nil
	}
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	shell := exec.CommandContext(ctx, "sh", "-c", c.script)
	shell.Env = append(os.Environ(), about.environment(networks)...)
	if c.dir != "" {
		if err := os.MkdirAll(c.dir, 0o700); err != nil {
			return nil, fmt.Errorf("making a working directory for %s: %w", c.key, err)
		}
		shell.Dir, shell.Env = c.dir, append(shell.Env, "TMPDIR="+c.dir)
	}
	shell.Stdin, shell.Stdout, shell.Stderr = strings.NewReader(about.Data+"\n"), &stdout, &stderr
	// The timeout ends the shell's children too.
	shell.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	shell.Cancel = func() error { return syscall.Kill(-shell.Process.Pid, syscall.SIGKILL) }
	shell.WaitDelay = outputGrace
	switch err := shell.Run(); {
	case err == nil || errors.Is(err, exec.ErrWaitDelay):
		return &stdout, nil
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return nil, fmt.Errorf("%s was stopped after %s; have it leave slow work in the background", c.key, commandTimeout)
	default:
		return nil, fmt.Errorf("%s: %w, saying %.300q; correct it, and see that it can be run twice", c.key, err, stderr.String())
	}
}

// output keeps the start of what a command writes.
type output struct {
	kept      []byte
	truncated bool
}

func (o *output) Write(text []byte) (int, error) {
	room := maxOutput - len(o.kept)
	o.kept = append(o.kept, text[:min(len(text), room)]...)
	o.truncated = o.truncated || len(text) > room
	return len(text), nil
}

func (o *output) String() string { return string(bytes.TrimSpace(o.kept)) }
