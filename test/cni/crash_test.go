package cni_test

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// everything makes ADD take every step that it has.
const everything = `{"cniVersion": "1.1.0", "name": "cbr0", "type": "flannel",
	"delegate": {"hairpinMode": true, "isDefaultGateway": true, "ipMasq": true, "macspoofchk": true},
	"runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 7, "protocol": "tcp"}]}}`

func (p *pod) mustCall(command string) {
	p.node.t.Helper()
	_, err := p.call("flannel", command, everything)
	must(p.node.t, err)
}

func TestKilledAtEachStep(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"ADD", "DEL"} {
		// run kills the command on a fresh node, where ADD also has the bridge and the tables to make.
		run := func(t *testing.T, killAt int) (*pod, int) {
			p := newNode(t).newPod()
			if command == "DEL" {
				p.mustCall("ADD")
			}
			var steps int
			p.node.Must(func() (err error) {
				steps, err = runUntil(p.command("flannel", command, everything), killAt)
				return err
			})
			return p, steps
		}
		_, steps := run(t, -1)
		if steps < 10 {
			t.Fatalf("%s was seen to take only %d steps", command, steps)
		}

		// The steps mostly wait for the kernel, so more run at once than t.Parallel would allow.
		var group errgroup.Group
		group.SetLimit(8)
		var kills atomic.Int32
		for step := 1; step <= steps; step++ {
			for _, cure := range []string{"DEL", "GC"} {
				group.Go(func() error {
					t.Run(fmt.Sprintf("%s step %d then %s", command, step, cure), func(t *testing.T) {
						p, reached := run(t, step)
						if reached == step {
							kills.Add(1)
						}
						p.mustCall(cure)
						p.node.wantClean()
						if cure == "DEL" && command == "ADD" {
							wantNodeWorks(t, p)
						}
					})
					return nil
				})
			}
		}
		must(t, group.Wait())
		t.Logf("%s has %d steps, and was killed %d times", command, steps, kills.Load())
		if int(kills.Load()) < steps {
			t.Errorf("%s ran to its end in most runs", command)
		}
	}
}

// wantNodeWorks checks that nothing which pods share was left half made.
func wantNodeWorks(t *testing.T, p *pod) {
	t.Helper()
	p.mustCall("ADD")
	p.node.WaitDial("tcp", localhost(8080))
	p.WaitDial("tcp", netip.AddrPortFrom(netip.MustParseAddr("fd00:244:0:1::1"), lab.EchoPort))
	wantEqual(t, "the bridge's MTU", linkOf(t, p.node.Host, "cni0").MTU, 1430)
}

func TestDiskFillsAtEachStep(t *testing.T) {
	t.Parallel()
	for _, dir := range []string{"/var/lib/cni", "/run/flannel"} {
		t.Run(dir, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			p := n.newPod()
			n.Must(func() error {
				if err := os.MkdirAll(dir, 0o755); err != nil {
					return err
				}
				return unix.Mount("tmpfs", dir, "tmpfs", 0, "")
			})
			n.WriteFile(lab.SubnetEnvPath, dualStackEnv)
			n.WriteFile(dir+"/lock", "fills the first page")
			resize := func(pages int) {
				n.Must(func() error {
					var usage unix.Statfs_t
					if err := unix.Statfs(dir, &usage); err != nil {
						return err
					}
					return unix.Mount("", dir, "", unix.MS_REMOUNT, fmt.Sprint("nr_blocks=", int(usage.Blocks-usage.Bfree)+pages))
				})
			}
			for free := 0; ; free++ {
				resize(free)
				_, err := p.call("flannel", "ADD", everything)
				if err == nil {
					if free < 3 {
						t.Fatalf("ADD ran out of space only %d times", free)
					}
					break
				}
				wantError(t, err, types.ErrIOFailure, "no space left")
				n.wantClean()
			}
			resize(0)
			p.mustCall("DEL")
			n.wantClean()
		})
	}
}

func TestStateCutShortByAPowerLoss(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(string) string{
		"empty":     func(string) string { return "" },
		"zeros":     func(text string) string { return strings.Repeat("\x00", len(text)) },
		"cut early": func(text string) string { return text[:min(len(text), 5)] },
		"cut late":  func(text string) string { return text[:max(len(text)-1, 0)] },
	} {
		for _, dir := range []string{"/var/lib/cni", addressDir, savedDir} {
			t.Run(name+" in "+dir, func(t *testing.T) {
				t.Parallel()
				n := newNode(t)
				p := n.addPod()
				for _, path := range n.files(dir) {
					text, err := n.ReadFile(path)
					must(t, err)
					n.WriteFile(path, damage(text))
				}
				n.reboot()
				must(t, p.del())
				n.wantClean()
			})
		}
	}
}

// reboot leaves only what is on disk. Pods' namespaces stay, as a new boot may
// well give another namespace the same path and number.
func (n *node) reboot() {
	n.t.Helper()
	n.WriteFile("/run/boot_id", "a-later-boot\n")
	n.Sh("mount --bind /run/boot_id /proc/sys/kernel/random/boot_id; rm -rf /run/flannel /run/runtime; ip link del cni0")
	for _, veth := range n.veths() {
		n.Run("ip", "link", "del", veth)
	}
}
