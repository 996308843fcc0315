package vm

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/lab/sandbox"
)

const (
	guestVar = "TWILL_VM"
	// bootNetwork names the guest's first network namespace, which has its NICs.
	bootNetwork = "/boot-network"
	// A bridge filters nothing until br_netfilter is loaded, and nothing loads it.
	prepareGuest = `modprobe -a br_netfilter tun; touch "$0"; mount --bind /proc/self/ns/net "$0"; exec "$@"`
)

// Inside reports whether Rerun started this process.
func Inside() bool { return os.Getenv(guestVar) != "" }

// Rerun runs the calling test, with its subtests, in a guest, and takes on its
// result. It returns true when that is done, and false inside the guest:
//
//	if vm.Rerun(t, vm.Linux61) {
//		return
//	}
func Rerun(t *testing.T, kernel Kernel) bool {
	t.Helper()
	return RerunWith(t, Options{Kernel: kernel})
}

// RerunWith is Rerun with any options but Command.
func RerunWith(t *testing.T, options Options) bool {
	t.Helper()
	if Inside() {
		return false
	}
	var pattern []string
	for part := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(part)+"$")
	}
	console := runTests(t, options, strings.Join(pattern, "/"))
	if strings.Contains(console, "--- SKIP: "+t.Name()+" ") {
		t.Skip("skipped in the virtual machine")
	}
	if !strings.Contains(console, "--- PASS: "+t.Name()+" ") {
		t.Fatal("the virtual machine did not run this test")
	}
	return true
}

// RerunFor is Rerun only if this kernel Lacks one of these kinds of link.
func RerunFor(t *testing.T, kinds ...string) bool {
	t.Helper()
	return !Inside() && Lacks(t, kinds...) && Rerun(t, Linux61)
}

// Lacks reports whether this kernel can't make one of these kinds of link, such
// as "wireguard", "ipip", "gre" or "vlan".
func Lacks(t sandbox.T, kinds ...string) bool {
	t.Helper()
	probe := sandbox.NewNet(t)
	defer probe.Close()
	lacks := func(kind string) bool {
		// A kernel that knows the kind may still dislike having no options.
		link := &netlink.GenericLink{LinkAttrs: netlink.LinkAttrs{Name: "p" + kind}, LinkType: kind}
		return errors.Is(probe.Netlink().LinkAdd(link), unix.EOPNOTSUPP)
	}
	return slices.ContainsFunc(kinds, lacks)
}

// TakeNIC moves one of the guest's NICs into a namespace of a rerun test.
func TakeNIC(name string, into *sandbox.Namespace) {
	into.Run("nsenter", "--net="+bootNetwork, "ip", "link", "set", name, "netns", filepath.Base(into.Path()))
}

// RunTests runs the tests of this binary that match a -run pattern in one
// guest, fails unless some ran and all passed, and returns what they printed.
func RunTests(t *testing.T, kernel Kernel, pattern string) string {
	t.Helper()
	return runTests(t, Options{Kernel: kernel}, pattern)
}

func runTests(t *testing.T, options Options, pattern string) string {
	t.Helper()
	kernel := cmp.Or(options.Kernel, Linux61)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	// Leave time to print what the guest was doing.
	limit := time.Hour
	if deadline, ok := t.Deadline(); ok {
		limit = time.Until(deadline) * 9 / 10
	}
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, sandbox.StageVar+"=") // The guest makes its own.
	})
	options.Env = slices.Concat(env, options.Env, []string{guestVar + "=" + string(kernel)})
	options.Command = []string{
		"sh", "-ec", prepareGuest, bootNetwork,
		self, "-test.v", "-test.run=" + pattern, fmt.Sprint("-test.short=", testing.Short()),
	}
	guest := Start(t, options)
	defer time.AfterFunc(limit, guest.Kill).Stop()

	err = guest.Wait()
	console := guest.Console()
	if err == nil && !strings.Contains(console, "=== RUN") {
		err = fmt.Errorf("no test matches %s", pattern)
	}
	// The prefix keeps tools from taking the guest's results for this run's.
	t.Logf("on Linux %s:\n| %s", kernel, strings.ReplaceAll(strings.TrimSpace(console), "\n", "\n| "))
	if err != nil {
		t.Fatal(err)
	}
	return console
}
