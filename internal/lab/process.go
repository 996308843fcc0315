package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab/sandbox"
)

// A Process is a daemon that a test can stop and start. A failed test shows
// the end of its log, and a data race or a panic there fails the test.
type Process struct {
	// Path, Args and Env may be changed between runs. Env adds to the lab's own.
	Path      string
	Args, Env []string
	// Ready, if set, is what Start waits for.
	Ready func() error

	t    T
	name string
	ns   *sandbox.Namespace
	// capabilities, unless nil, are all that the process gets.
	capabilities []int

	log    *os.File
	logged int64 // the size of the log when the latest run began
	cmd    *exec.Cmd
	exited chan struct{}
}

func newProcess(t T, ns *sandbox.Namespace, name string) *Process {
	t.Helper()
	log, err := os.CreateTemp("", "log")
	must(t, err)
	p := &Process{t: t, name: name, ns: ns, log: log}
	t.Cleanup(func() {
		p.Kill()
		p.report()
		_ = log.Close()
		_ = os.Remove(log.Name())
	})
	return p
}

// Start starts the process and waits until it is ready.
func (p *Process) Start() {
	p.t.Helper()
	p.Launch()
	p.WaitReady()
}

// Launch starts the process and waits for nothing.
func (p *Process) Launch() {
	p.t.Helper()
	if p.Running() {
		p.t.Fatalf("%s is already running", p.name)
	}
	p.logged = int64(len(p.FullLog()))
	cmd := exec.Command(p.Path, p.Args...)
	cmd.Stdout, cmd.Stderr = p.log, p.log
	cmd.Env = slices.Concat(os.Environ(), p.Env)
	cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	err := p.ns.Do(func() error {
		if err := limitCapabilities(p.capabilities); err != nil {
			return err
		}
		return cmd.Start()
	})
	if err != nil {
		p.t.Fatalf("start %s: %v", p.name, err)
	}
	exited := make(chan struct{})
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // Wait has the status.
		close(exited)
	}()
}

// limitCapabilities takes all others from the programs that this thread starts.
func limitCapabilities(keep []int) error {
	if keep == nil {
		return nil
	}
	for capability := range unix.CAP_LAST_CAP + 1 {
		if slices.Contains(keep, capability) {
			continue
		}
		err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0)
		if err != nil && !errors.Is(err, unix.EINVAL) { // Older kernels know fewer.
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
	}
	return nil
}

// WaitReady waits until Ready returns nil.
func (p *Process) WaitReady() {
	p.t.Helper()
	if p.Ready == nil {
		return
	}
	// Starting takes CPU, which a busy machine hands out slowly.
	err := poll(3*Patience, func() error {
		if !p.Running() {
			return nil
		}
		return p.Ready()
	})
	if !p.Running() {
		err = errors.New("it is not running")
	}
	if err != nil {
		p.t.Fatalf("%s did not become ready: %v\n%s", p.name, err, lastLines(p.Log(), 10))
	}
}

// Running reports whether the process has been started and has not ended.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.cmd != nil
	}
}

// Pid is the id of the latest run.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Signal signals the process, if it is running. SIGSTOP returns only once it
// has taken effect: until then, the process's other threads run on.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	if !p.Running() {
		return
	}
	_ = p.cmd.Process.Signal(signal) // It may have just ended.
	if signal == unix.SIGSTOP {
		Eventually(p.t, p.frozen)
	}
}

func (p *Process) frozen() error {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", p.Pid())) // The pattern is sound.
	for _, thread := range threads {
		if status, err := os.ReadFile(thread); err == nil && !strings.Contains(string(status), "State:\tT") {
			return fmt.Errorf("%s has not stopped", p.name)
		}
	}
	return nil
}

// Wait waits for the process to end, and returns its exit status: -1 if a
// signal ended it.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(Patience):
		p.t.Fatalf("%s is still running after %v", p.name, Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Stop asks the process to end, and waits until it has.
func (p *Process) Stop() {
	p.t.Helper()
	if p.Running() {
		p.Signal(unix.SIGTERM)
		p.Wait()
	}
}

// Kill ends the process and its children without warning.
func (p *Process) Kill() {
	if p.Running() {
		_ = unix.Kill(-p.Pid(), unix.SIGKILL) // It may have just ended.
		<-p.exited
	}
}

// Restart is Stop and then Start.
func (p *Process) Restart() {
	p.t.Helper()
	p.Stop()
	p.Start()
}

// Log returns what the latest run has printed.
func (p *Process) Log() string { return p.FullLog()[p.logged:] }

// FullLog returns what all runs have printed.
func (p *Process) FullLog() string {
	p.t.Helper()
	text, err := os.ReadFile(p.log.Name())
	must(p.t, err)
	return string(text)
}

// WaitLog waits until the latest run has printed text.
func (p *Process) WaitLog(text string) {
	p.t.Helper()
	Eventually(p.t, func() error {
		if !strings.Contains(p.Log(), text) {
			return fmt.Errorf("%s has not logged %q", p.name, text)
		}
		return nil
	})
}

var crash = regexp.MustCompile(`(?m)^(WARNING: DATA RACE|panic: |fatal error: )`)

func (p *Process) report() {
	log := p.FullLog()
	if at := crash.FindStringIndex(log); at != nil {
		// Unindented, so that the test runner takes it for a crash, and gives the test no second run.
		if _, isTest := p.t.(*testing.T); isTest {
			fmt.Println("panic: a daemon crashed or raced:", p.name)
		}
		p.t.Errorf("%s crashed or raced:\n%.8000s", p.name, log[at[0]:])
	} else if p.t.Failed() && log != "" {
		p.t.Logf("the log of %s ends:\n%s", p.name, lastLines(log, 25))
	}
}

func lastLines(text string, count int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-count):], "\n")
}
