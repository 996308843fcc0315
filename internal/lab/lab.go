// Package lab builds clusters out of namespaces, for tests, benchmarks and the
// demo: a real API server or etcd, the real binaries, and real traffic.
//
//	func TestMain(m *testing.M) { lab.Main(m) }
//
//	func TestPodsTalk(t *testing.T) {
//		t.Parallel()
//		c := lab.New(t, lab.Options{Families: lab.DualStack})
//		nodes := c.AddNodes(2)
//		lab.Reach(t, nodes[0].AddPod(), nodes[1].AddPod())
//	}
//
// Whatever can't go wrong in a passing test returns no error, and fails the
// test that made the cluster. All of it ends with that test.
package lab

import (
	"os"
	"testing"
	"time"

	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
	"twill/subnet"
)

type (
	// T is the part of *testing.T that the lab uses.
	T = sandbox.T
	// Family is IPv4 or IPv6.
	Family = subnet.Family
)

// The address families.
const (
	IPv4 = subnet.IPv4
	IPv6 = subnet.IPv6
)

// The values of Options.Families.
var (
	IPv4Only  = []Family{IPv4}
	IPv6Only  = []Family{IPv6}
	DualStack = []Family{IPv4, IPv6}
)

// Patience bounds every wait. Only a failing test sits it out.
var Patience = time.Minute

func init() {
	if vm.Inside() {
		Patience *= 4
	}
}

// Main runs a package's tests in a lab:
//
//	func TestMain(m *testing.M) { lab.Main(m) }
func Main(m *testing.M) {
	Enter()
	os.Exit(m.Run())
}

// Enter builds twill, and then does what sandbox.Enter does.
func Enter() {
	if !sandbox.Inside() {
		buildBinaries()
	}
	sandbox.Enter()
}

// Eventually calls check until it returns nil, and fails the test with its
// last error when Patience runs out.
func Eventually(t T, check func() error) {
	t.Helper()
	if err := poll(Patience, check); err != nil {
		t.Fatalf("after %v: %v", Patience, err)
	}
}

func poll(limit time.Duration, check func() error) error {
	start := time.Now()
	for {
		err := check()
		waited := time.Since(start)
		if err == nil || waited > limit {
			return err
		}
		// Short waits are timed closely, and long ones cost little.
		time.Sleep(min(2*time.Millisecond+waited/10, 250*time.Millisecond))
	}
}

func must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// optional returns the options of a call that takes none or one.
func optional[Options any](given []Options) (options Options) {
	if len(given) > 0 {
		return given[0]
	}
	return options
}

func tempDir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "lab")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}
