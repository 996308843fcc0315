package extension

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"twill/backend"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// A rig plays the agent's loop. Its commands run in dir, and write to the file "log".
type rig struct {
	*testing.T
	dir     string
	backend *extension
	journal *journal.Journal
	pass    model.Pass
	stop    func()
}

func logging(word string) string { return `echo ` + word + ` $SUBNET $PUBLIC_IP "$(cat)" >>log` }

func start(t *testing.T, dir string, scripts map[string]string) *rig {
	t.Helper()
	options := map[string]string{"SubnetAddCommand": logging("add"), "SubnetRemoveCommand": logging("remove")}
	maps.Copy(options, scripts)
	for key, script := range options {
		options[key] = "cd '" + dir + "'\n" + script
	}
	text, _ := json.Marshal(options)
	r := &rig{T: t, dir: dir, journal: journal.New(slog.New(slog.DiscardHandler))}
	r.backend, _ = New(subnet.ReadKeys("Backend", text)).(*extension)
	address := netip.MustParseAddr("192.0.2.1")
	r.pass = model.Pass{Replanned: true, Listed: true, Node: model.Node{
		Networks: subnet.Networks{netip.MustParsePrefix("10.244.0.0/16")},
		Subnets:  [2]netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")},
		Underlay: [2]model.Underlay{{MTU: 1500, Address: address, Public: address}},
	}}
	ctx, cancel := context.WithCancel(context.Background())
	jobs := job.NewRunner(ctx, func() {})
	_, _ = r.backend.Start(subsystem.Env{Paths: subsystem.Paths{StateDir: dir}, Journal: r.journal, Jobs: jobs})
	r.stop = func() { cancel(); jobs.Wait() }
	t.Cleanup(r.stop)
	return r
}

func peerOn(network, host int, data string) *model.Peer {
	text, _ := json.Marshal(data)
	return &model.Peer{Lease: &subnet.Lease{Name: fmt.Sprint("node-", host), Endpoints: [2]subnet.Endpoint{{
		Subnet:   netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", network)),
		PublicIP: netip.MustParseAddr(fmt.Sprint("192.0.2.", host)),
		Data:     string(text),
	}}}}
}

func comes(p *model.Peer) model.PeerChange {
	return model.PeerChange{PeerKey: model.PeerKey{Name: p.Lease.Name}, New: p}
}

func goes(p *model.Peer) model.PeerChange {
	return model.PeerChange{PeerKey: model.PeerKey{Name: p.Lease.Name}, Old: p}
}

// sync makes a pass, and reports whether the backend is ready.
func (r *rig) sync(changes ...model.PeerChange) bool {
	r.pass.Changed = changes
	err := r.backend.Sync(&r.pass)
	r.pass.Replanned = false
	return err == nil && !r.backend.Learned(&r.pass).Incomplete
}

func (r *rig) log() string {
	text, _ := os.ReadFile(filepath.Join(r.dir, "log"))
	return string(text)
}

func (r *rig) await(what string, done func() bool) {
	r.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("never saw %s; problems: %v; log:\n%s", what, r.journal.Problems(), r.log())
		}
	}
}

func (r *rig) awaitLog(lines ...string) {
	r.Helper()
	want := strings.Join(lines, "\n") + "\n"
	r.await("the log:\n"+want, func() bool { r.sync(); return r.log() == want })
}

func (r *rig) awaitReady() { r.await("readiness", func() bool { return r.sync() }) }

func (r *rig) touch(name string) {
	if err := os.WriteFile(filepath.Join(r.dir, name), nil, 0o600); err != nil {
		r.Fatal(err)
	}
}

func TestCommandsRunInOrderAndDataStaysText(t *testing.T) {
	t.Parallel()
	r := start(t, t.TempDir(), map[string]string{
		"PreStartupCommand":  "echo noise >&2\r\necho ' my data '\r\n",
		"PostStartupCommand": `echo post $NETWORK $SUBNET $PUBLIC_IP "[$IPV6SUBNET$PUBLIC_IPV6]" >>log`,
	})
	r.await("the data to publish", func() bool {
		plan, _ := r.backend.PlanNode(r.pass.Node, backend.Found{})
		return plan.Data[subnet.IPv4] == `"my data"`
	})
	const data = `$(echo run); "quoted" *`
	r.sync(comes(peerOn(2, 2, data)))
	r.awaitLog("post 10.244.0.0/16 10.244.1.0/24 192.0.2.1 []", "add 10.244.2.0/24 192.0.2.2 "+data)
}

func TestSubnetThatChangesHandsIsRemovedFirst(t *testing.T) {
	t.Parallel()
	r := start(t, t.TempDir(), nil)
	old := peerOn(2, 2, "old")
	r.sync(comes(old))
	r.awaitReady()
	r.sync(comes(peerOn(2, 3, "new")), goes(old))
	r.awaitLog("add 10.244.2.0/24 192.0.2.2 old", "remove 10.244.2.0/24 192.0.2.2 old", "add 10.244.2.0/24 192.0.2.3 new")
}

func TestSlowCommandDelaysNoOtherPeer(t *testing.T) {
	t.Parallel()
	r := start(t, t.TempDir(), map[string]string{
		"SubnetAddCommand": `read data; until [ $data = quick -o -e go ]; do sleep 0.02; done; echo $data >>log`,
	})
	r.sync(comes(peerOn(2, 2, "slow")))
	r.sync(comes(peerOn(3, 3, "quick")))
	r.awaitLog("quick")
	if r.sync() {
		t.Error("ready before the first peer's command has finished")
	}
	r.touch("go")
	r.awaitLog("quick", "slow")
	r.awaitReady()
}

func TestFailedCommandIsReportedAndRetried(t *testing.T) {
	t.Parallel()
	r := start(t, t.TempDir(), map[string]string{
		"SubnetAddCommand": `: hunter2; [ -e go ] || { echo no luck >&2; exit 3; }; echo added >>log`,
	})
	r.sync(comes(peerOn(2, 2, "")))
	r.awaitReady()
	problems := fmt.Sprint(r.journal.Problems())
	r.touch("go")
	if !strings.Contains(problems, `peer node-2: Backend.SubnetAddCommand: exit status 3, saying "no luck"`) || strings.Contains(problems, "hunter2") {
		t.Errorf("want the peer and the cause, and not the script: %s", problems)
	}
	r.awaitLog("added")
	r.await("the problem's end", func() bool { return len(r.journal.Problems()) == 0 })
}

func TestPeerThatLeftDuringARestartIsRemovedAfterTheList(t *testing.T) {
	t.Parallel()
	first := start(t, t.TempDir(), nil)
	first.sync(comes(peerOn(2, 2, "left")))
	first.awaitReady()
	first.stop()

	r := start(t, first.dir, nil)
	r.pass.Listed = false
	r.sync(comes(peerOn(3, 3, "stays")))
	r.awaitLog("add 10.244.2.0/24 192.0.2.2 left", "add 10.244.3.0/24 192.0.2.3 stays")
	r.pass.Listed = true
	r.awaitReady()
	r.awaitLog("add 10.244.2.0/24 192.0.2.2 left", "add 10.244.3.0/24 192.0.2.3 stays", "remove 10.244.2.0/24 192.0.2.2 left")
}

func TestOversizedDataIsNotPublished(t *testing.T) {
	t.Parallel()
	r := start(t, t.TempDir(), map[string]string{"PreStartupCommand": "seq 100000"})
	r.await("the refusal", func() bool {
		_, err := r.backend.PlanNode(r.pass.Node, backend.Found{})
		return strings.Contains(fmt.Sprint(err), "printed more than")
	})
}
