package lab_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestKilledLabLeavesNothing(t *testing.T) {
	const victim = "TWILL_TEST_VICTIM=1"
	if os.Getenv("TWILL_TEST_VICTIM") != "" {
		lab.New(t, lab.Options{Etcd: true}).AddNode().AddPod()
		fmt.Println("the lab is up")
		time.Sleep(lab.Patience * 2)
		return
	}
	t.Parallel()
	victims := func() (count int) {
		files, _ := filepath.Glob("/proc/*/environ")
		for _, file := range files {
			if env, _ := os.ReadFile(file); strings.Contains(string(env), victim) {
				count++
			}
		}
		return count
	}
	machine := lab.NewHost(t, "machine", sandbox.NewHost(t))
	temp := t.TempDir()
	state := func() string {
		return machine.Sh(`ls /sys/class/net; nft list ruleset; grep -v /run/netns/ /proc/self/mounts
			find /run /var/lib /etc/cni /opt/cni /sys/fs/bpf %s -xdev`, temp)
	}
	before := state()

	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	run := machine.Process(self, "-test.run=^"+t.Name()+"$")
	run.Env = []string{victim, sandbox.StageVar + "=", "TMPDIR=" + temp}
	run.Start()
	run.WaitLog("the lab is up")
	if count := victims(); count < 4 {
		t.Fatalf("found %d processes, want the test twice, etcd and the agent", count)
	}

	run.Signal(unix.SIGKILL)
	lab.Eventually(t, func() error {
		if count := victims(); count > 0 {
			return fmt.Errorf("%d processes outlive it", count)
		}
		return nil
	})
	if after := state(); after != before {
		t.Errorf("before:\n%s\nafter:\n%s", before, after)
	}
}

func TestNextClusterGetsTheSameServerWiped(t *testing.T) {
	t.Parallel()
	var first int
	t.Run("first", func(t *testing.T) {
		c := lab.New(t)
		first = c.API.Pid()
		c.AddService(lab.EchoPort, c.AddNode().AddPod(lab.PodOptions{Namespace: "shop"}))
		if err := c.Kube.RbacV1().ClusterRoles().Delete(t.Context(), "twill", metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
	})
	c := lab.New(t)
	if c.API.Pid() != first {
		t.Error("another API server was started")
	}
	if _, err := c.Kube.CoreV1().Namespaces().Get(t.Context(), "shop", metav1.GetOptions{}); err == nil {
		t.Error("a namespace is left")
	}
	// These take the same names as before, and the agent needs its role.
	n := c.AddNode()
	c.AddService(lab.EchoPort, n.AddPod(lab.PodOptions{Namespace: "shop"}))

	api := strings.Replace(c.API.URL, "https", "http", 1)
	c.API.Cut()
	if _, err := n.Get(api); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("after Cut: %v", err)
	}
	c.API.Restore()
	n.Agent.Restart()
}

func TestTrafficHelpersNoticeFaults(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack})
	client := c.Underlay.AddHost("client")
	for _, family := range lab.DualStack {
		lab.Eventually(t, func() error {
			return client.Ping(c.Outside.IP(family), lab.PingOptions{Size: 1500, DontFragment: true})
		})
		lab.Eventually(t, func() error {
			if err := client.Ping(c.Outside.IP(family), lab.PingOptions{Size: 1501, DontFragment: true}); !errors.Is(err, unix.EMSGSIZE) {
				return fmt.Errorf("a ping over the MTU: %w", err)
			}
			return nil
		})
	}

	// A stream's payload is its number.
	c.Outside.Sh(`nft 'add table inet t; add chain inet t in { type filter hook input priority 0; }
		add rule inet t in udp length 12 @th,64,32 0-2 drop'`)
	if loss := client.Stream(c.Outside.Echo(lab.IPv4)).Stop(); loss.Lost != 3 || loss.Outage == 0 {
		t.Errorf("three datagrams were dropped, and the stream found %+v", loss)
	}
}

func TestAStoppedProcessHasStopped(t *testing.T) {
	t.Parallel()
	daemon := lab.NewHost(t, "host", sandbox.NewNet(t)).Process("sleep", "600")
	daemon.Start()
	daemon.Signal(unix.SIGSTOP)
	if status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", daemon.Pid())); !strings.Contains(string(status), "(stopped)") {
		t.Errorf("got %v:\n%s", err, status)
	}
}

// recorder is a T whose end the test decides.
type recorder struct {
	*testing.T
	cleanups []func()
	errors   string
}

func (r *recorder) Cleanup(f func())                  { r.cleanups = append(r.cleanups, f) }
func (r *recorder) Errorf(format string, args ...any) { r.errors += fmt.Sprintf(format, args...) }

func TestRaceReportFailsTheTest(t *testing.T) {
	t.Parallel()
	r := &recorder{T: t}
	daemon := lab.NewHost(r, "host", sandbox.NewNet(t)).Process("echo", "WARNING: DATA", "RACE")
	daemon.Start()
	daemon.Wait()
	for _, cleanup := range r.cleanups {
		cleanup()
	}
	if !strings.Contains(r.errors, "echo on host crashed or raced") {
		t.Errorf("the test was told %q", r.errors)
	}
}
