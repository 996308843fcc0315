package sandbox

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Exec runs a program in the namespace and returns all that it printed.
func (ns *Namespace) Exec(name string, args ...string) (string, error) {
	var out bytes.Buffer
	err := ns.Do(func() error {
		cmd := exec.Command(name, args...)
		cmd.Stdout, cmd.Stderr = &out, &out
		return cmd.Run()
	})
	if err != nil {
		err = fmt.Errorf("%s %s: %w\n%s", name, strings.Join(args, " "), err, &out)
	}
	return out.String(), err
}

// Run is Exec, and fails the test if the program fails.
func (ns *Namespace) Run(name string, args ...string) string {
	ns.t.Helper()
	out, err := ns.Exec(name, args...)
	if err != nil {
		ns.t.Fatalf("%v", err)
	}
	return out
}

// Sh runs a shell script, made as by fmt.Sprintf, and fails the test at its
// first failing command.
func (ns *Namespace) Sh(format string, args ...any) string {
	ns.t.Helper()
	return ns.Run("sh", "-ec", fmt.Sprintf(format, args...))
}

// Sysctl sets a key such as "net/ipv4/ip_forward".
func (ns *Namespace) Sysctl(key, value string) {
	ns.t.Helper()
	if !strings.HasPrefix(key, "net/") {
		ns.t.Fatalf("sysctl %s would change the whole machine: only keys under net/ belong to a namespace", key)
	}
	ns.Must(func() error { return setSysctl(key, value) })
}

// ReadFile reads a file as the namespace sees it.
func (ns *Namespace) ReadFile(path string) (string, error) {
	var data []byte
	err := ns.Do(func() (err error) {
		data, err = os.ReadFile(path)
		return err
	})
	return string(data), err
}

// WriteFile writes a file, and the directories above it, as the namespace
// sees them.
func (ns *Namespace) WriteFile(path, content string) {
	ns.t.Helper()
	ns.Must(func() error {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		return os.WriteFile(path, []byte(content), 0o644)
	})
}
