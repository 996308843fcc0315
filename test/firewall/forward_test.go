package firewall_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
)

var flavors = []string{"nft", "legacy"}

// both runs a command with a flavour's programs for IPv4 and IPv6.
func both(node *lab.Node, flavor, arguments string) {
	node.Sh("iptables-%[1]s -w %[2]s; ip6tables-%[1]s -w %[2]s", flavor, arguments)
}

func TestClosedForwardIsOpenedForPodsAlone(t *testing.T) {
	t.Parallel()
	for _, flavor := range flavors {
		t.Run(flavor, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack})
			node, peer := c.AddNode(lab.NodeOptions{Stopped: true}), c.AddNode()
			both(node, flavor, "-P FORWARD DROP")
			node.Agent.Start()
			pod, remote := node.AddPod(), peer.AddPod()
			wantOpen := func() {
				t.Helper()
				lab.Reach(t, remote, pod)
				wantEgress(t, c, pod)
			}
			wantOpen()
			other := map[string]string{"nft": "cat /proc/net/ip_tables_names", "legacy": "nft list tables"}[flavor]
			if tables := node.Sh("%s", other); strings.Contains(tables, "filter") {
				t.Errorf("the flavour that the host doesn't use got a table:\n%s", tables)
			}

			// A reload, to a policy of ACCEPT and a trailing REJECT behind a jump.
			node.Sh(`printf '*filter\n:FORWARD ACCEPT\n:refuse -\n-A FORWARD -p tcp --dport 9 -j DROP\n-A FORWARD -j refuse\n-A refuse -j REJECT\nCOMMIT\n' > /run/rules
				iptables-%[1]s-restore -w < /run/rules; ip6tables-%[1]s-restore -w < /run/rules`, flavor)
			wantOpen()
			node.Agent.WaitLog("kind=iptables")

			// A REJECT ahead of our rules.
			both(node, flavor, "-I FORWARD 2 -j REJECT")
			wantOpen()
			want := fmt.Sprintf(`-P FORWARD ACCEPT
-A FORWARD -p tcp -m tcp --dport 9 -j DROP
-A FORWARD -s %[1]s -m comment --comment "twill pod traffic" -j ACCEPT
-A FORWARD -d %[1]s -m comment --comment "twill pod traffic" -j ACCEPT
-A FORWARD -j REJECT --reject-with icmp-port-unreachable
-A FORWARD -j refuse`, c.Network(lab.IPv4))
			waitOutput(t, node, "iptables-"+flavor+" -w -S FORWARD", want, true)

			// The node is no router for others, until the host's own rules say so.
			behind := c.AddSegment()
			inner, visitor := behind.AddHost("inner"), c.Underlay.AddHost("visitor")
			inner.Sh("ip route replace default via %s", behind.Plug(node, "eth1")[0])
			routePods(visitor, node, behind.Prefix(lab.IPv4))
			if _, err := visitor.Dial("tcp", inner.Echo(lab.IPv4)); err == nil {
				t.Error("the node forwards traffic that is not a pod's")
			}
			node.Sh("iptables-%s -w -I FORWARD -j ACCEPT", flavor)
			lab.Reach(t, visitor, &lab.Host{Name: "inner", IPs: inner.IPs[:1]})
		})
	}
}

func TestForwardIsLeftAloneWhenToldSo(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	node := c.AddNode()
	node.Sh("iptables-nft -P FORWARD DROP")
	waitOutput(t, node, "iptables-nft -S", "twill", true)
	node.Agent.Args = append(node.Agent.Args, "--iptables-forward-rules=false")
	node.Agent.Restart()
	waitOutput(t, node, "iptables-nft -S", "twill", false)
}

func TestWithoutAnIptablesProgram(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	node := c.AddNode(lab.NodeOptions{Stopped: true, Env: []string{"PATH=/nonexistent"}})
	node.Sh("iptables-nft -A FORWARD -p tcp --dport 9 -j DROP; iptables-legacy -t nat -S")
	node.Agent.Start()
	wantEgress(t, c, node.AddPod())
	if log := node.Agent.Log(); strings.Contains(log, "iptables") {
		t.Errorf("an open FORWARD needs no program, but the log says:\n%s", log)
	}

	node.Sh("iptables-nft -P FORWARD DROP")
	node.Agent.WaitLog("iptables-nft is not installed")
	lab.Eventually(t, func() error {
		if body, err := node.Get(lab.HealthURL + "/readyz"); err == nil {
			return fmt.Errorf("the node is ready behind a closed FORWARD: %s", body)
		}
		return nil
	})
	node.Sh("iptables-nft -P FORWARD ACCEPT")
	node.Agent.WaitReady()
}

// spy makes a directory of iptables programs that note each call in a file.
func spy(t *testing.T) (dir string, calls func() string) {
	dir = t.TempDir()
	record := filepath.Join(dir, "calls")
	for _, name := range []string{"iptables-nft", "iptables-legacy"} {
		path, err := exec.LookPath(name)
		if err != nil {
			t.Fatal(err)
		}
		// Written by another process: a descriptor of ours could leak into a
		// parallel test's child, and make the file busy.
		script := fmt.Sprintf("#!/bin/sh\necho %s \"$@\" >> %s\nexec %s \"$@\"\n", name, record, path)
		if err := exec.Command("sh", "-c", `printf %s "$1" > "$2" && chmod +x "$2"`, "sh", script, filepath.Join(dir, name)).Run(); err != nil {
			t.Fatal(err)
		}
	}
	return dir, func() string {
		text, _ := os.ReadFile(record) // None yet.
		return string(text)
	}
}

func TestChangesToOtherChainsStartNoProcess(t *testing.T) {
	t.Parallel()
	dir, calls := spy(t)
	node := lab.New(t).AddNode(lab.NodeOptions{Stopped: true, Env: []string{"PATH=" + dir}})
	for _, flavor := range flavors {
		node.Sh("iptables-%[1]s -N first; iptables-%[1]s -N second; iptables-%[1]s -A FORWARD -p udp -j second", flavor)
	}
	node.Agent.Start()
	// The agent looks once more after its own change to each flavour, and once for Flannel's rules.
	lab.Eventually(t, func() error {
		for _, flavor := range flavors {
			if strings.Count(calls(), flavor+" -t filter -S FORWARD") < 3 || !strings.Contains(calls(), flavor+" -t filter -S FLANNEL-FWD") {
				return fmt.Errorf("still settling:\n%s", calls())
			}
		}
		return nil
	})
	// A look can fall between its two inserts, so one more may be under way.
	const strays = 2
	before := calls()
	for range 6 {
		for _, flavor := range flavors {
			node.Sh("iptables-%[1]s -w -A first -j DROP; iptables-%[1]s -w -A INPUT -p tcp --dport 9 -j DROP", flavor)
		}
		time.Sleep(300 * time.Millisecond) // Several heartbeats in all.
	}
	if later := strings.TrimPrefix(calls(), before); strings.Count(later, "\n") > strays {
		t.Errorf("the agent ran:\n%s", later)
	}
}

func TestHeldIptablesLockDelaysNoPeer(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	node.Sh("iptables-legacy -P FORWARD DROP")
	holder := node.Process("flock", "/run/xtables.lock", "sh", "-c", "echo held; exec sleep 600")
	holder.Launch()
	holder.WaitLog("held")

	node.Agent.Launch()
	node.Agent.WaitLog("iptables-legacy")
	peer := c.AddNode()
	lab.Reach(t, node, peer.AddPod())

	holder.Kill()
	node.Agent.WaitReady()
	wantEgress(t, c, node.AddPod())
}
