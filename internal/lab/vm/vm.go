// Package vm boots Debian's kernels under QEMU's software emulation, for tests
// that need a kernel other than the machine's. A guest sees the machine's
// files, keeps its changes in memory, and shares sandbox.TempDir.
//
// `make kernels` fetches the kernels.
package vm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"twill/internal/lab/sandbox"
)

// Kernel is a series of Linux that Debian 12 ships.
type Kernel string

// The kernels that `make kernels` fetches.
const (
	Linux61  Kernel = "6.1"
	Linux612 Kernel = "6.12"
)

// Kernels lists them all.
var Kernels = []Kernel{Linux61, Linux612}

func (k Kernel) dir(t sandbox.T) string {
	t.Helper()
	cache, _ := os.UserCacheDir() // Without one, the kernel is missing.
	dir := filepath.Join(cmp.Or(os.Getenv("TWILL_CACHE"), filepath.Join(cache, "twill")), "kernels", string(k))
	if _, err := os.Stat(dir); err != nil {
		sandbox.Missing(t, fmt.Sprintf("Linux %s in %s; run `make kernels`", k, dir))
	}
	return dir
}

// Options describes a guest.
type Options struct {
	// Command runs as root, in the caller's directory. Then the guest powers off.
	Command []string
	// Env is the command's environment, besides PATH.
	Env []string
	// Kernel defaults to Linux61.
	Kernel Kernel
	// Taps become eth0, eth1 and so on, which are down and have random MACs.
	Taps []string
	// Namespace holds the taps, if the sandbox itself doesn't.
	Namespace *sandbox.Namespace
	// KernelArgs and QEMUArgs follow the lab's own, and so override them.
	KernelArgs, QEMUArgs []string
	// Console gets a copy of what the kernel and the command print.
	Console io.Writer
}

// A Guest is a running virtual machine. It is killed when the test ends.
type Guest struct {
	dir    string
	qemu   *exec.Cmd
	exited chan struct{}
}

// Start boots a guest, and doesn't wait for it.
func Start(t sandbox.T, options Options) *Guest {
	t.Helper()
	if !sandbox.Inside() {
		t.Fatalf("virtual machines run only in a sandbox: call sandbox.Main from TestMain")
	}
	qemu, kernel := sandbox.Tool(t, "qemu-system-x86_64"), cmp.Or(options.Kernel, Linux61).dir(t)
	g, err := start(qemu, kernel, options)
	if err != nil {
		t.Fatalf("start a virtual machine: %v", err)
	}
	t.Cleanup(func() {
		g.Kill()
		_ = os.RemoveAll(g.dir)
	})
	return g
}

func start(qemu, kernel string, options Options) (*Guest, error) {
	clock, err := clockArg()
	if err != nil {
		return nil, err
	}
	options.KernelArgs = append([]string{clock}, options.KernelArgs...)
	dir, err := os.MkdirTemp(sandbox.TempDir, "vm")
	if err != nil {
		return nil, err
	}
	g := &Guest{dir: dir, exited: make(chan struct{})}
	if err := g.writeScript(options); err != nil {
		return nil, err
	}
	console, err := os.Create(filepath.Join(dir, "console"))
	if err != nil {
		return nil, err
	}
	g.qemu = exec.Command(qemu, g.arguments(kernel, options)...)
	g.qemu.Stdout = io.MultiWriter(console, cmp.Or(options.Console, io.Discard))
	g.qemu.Stderr = g.qemu.Stdout
	if options.Namespace != nil {
		err = options.Namespace.Do(g.qemu.Start)
	} else {
		err = g.qemu.Start()
	}
	if err != nil {
		return nil, errors.Join(err, console.Close())
	}
	go func() {
		_ = g.qemu.Wait() // The command's own status is what counts.
		_ = console.Close()
		close(g.exited)
	}()
	return g, nil
}

func (g *Guest) arguments(kernel string, options Options) []string {
	kernelArgs := append([]string{
		"console=ttyS0", "quiet", "panic=-1", "script=" + filepath.Join(g.dir, "script"),
		// An emulated machine is a third faster without these.
		"mitigations=off", "highres=off", "norandmaps", "init_on_alloc=0", "audit=0", "apparmor=0",
		// A guest that is starved of CPU mistakes that for broken hardware.
		"no_timer_check", "tsc=reliable", "nowatchdog",
		"cryptomgr.notests",
	}, options.KernelArgs...)
	share := func(tag, path, more string) string {
		return "local,security_model=none,multidevs=remap,mount_tag=" + tag + ",path=" + strings.ReplaceAll(path, ",", ",,") + more
	}
	args := []string{
		"-accel", "tcg", "-cpu", "qemu64", "-smp", "1", "-m", "2048",
		"-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio", "-device", "virtio-rng-pci",
		"-kernel", filepath.Join(kernel, "vmlinux"), "-initrd", filepath.Join(kernel, "initramfs"),
		"-append", strings.Join(kernelArgs, " "),
		"-virtfs", share("root", "/", ",readonly=on"),
		"-virtfs", share("modules", filepath.Join(kernel, "modules"), ",readonly=on"),
		"-virtfs", share("tmp", sandbox.TempDir, ""),
	}
	for i, tap := range options.Taps {
		args = append(args,
			"-netdev", fmt.Sprintf("tap,id=nic%d,ifname=%s,script=no,downscript=no", i, tap),
			"-device", fmt.Sprintf("virtio-net-pci,netdev=nic%d,romfile=,mac=%s", i, randomMAC()))
	}
	return append(args, options.QEMUArgs...)
}

func randomMAC() string {
	n := rand.Uint32()
	return net.HardwareAddr{0x52, 0x54, byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)}.String()
}

func (g *Guest) writeScript(options Options) error {
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	command := slices.Concat([]string{"/usr/bin/env", "-C", dir, "PATH=" + os.Getenv("PATH")}, options.Env, options.Command)
	for i, word := range command {
		command[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	// stty waits until the console has printed everything.
	script := fmt.Sprintf("%s\necho $? >%s/status\n/bin/stty sane\necho o >/proc/sysrq-trigger\nread -r never\n",
		strings.Join(command, " "), g.dir)
	return os.WriteFile(filepath.Join(g.dir, "script"), []byte(script), 0o600)
}

// Wait waits for the guest to stop, and returns nil if its command succeeded.
func (g *Guest) Wait() error {
	<-g.exited
	status, err := os.ReadFile(filepath.Join(g.dir, "status"))
	if err != nil {
		return errors.New("the virtual machine stopped before its command did")
	}
	if status = bytes.TrimSpace(status); string(status) != "0" {
		return fmt.Errorf("the virtual machine's command ended with status %s", status)
	}
	return nil
}

// Kill cuts the power.
func (g *Guest) Kill() {
	_ = g.qemu.Process.Kill() // It may have stopped.
	<-g.exited
}

// Console returns what the kernel and the command have printed so far.
func (g *Guest) Console() string {
	text, _ := os.ReadFile(filepath.Join(g.dir, "console")) // It is gone only after the test.
	return strings.ReplaceAll(string(text), "\r", "")
}
