package cni_test

import (
	"strings"
	"testing"

	"twill/internal/cnistate"
	"twill/internal/lab"
)

var damages = map[string]func(string) string{
	"cut in half":  func(text string) string { return text[:len(text)/2] },
	"garbage":      func(string) string { return "\xff\xfe{garbage\x01" },
	"an object":    func(string) string { return "{}" },
	"null":         func(string) string { return "null" },
	"wrong values": strings.NewReplacer(`"bridge"`, `"bridgX"`, "twill-bridge", "twill-bridgX", "host-local", "host-lXcal", `"ipam"`, `"ipXm"`, "10.244.1.", "10.244.X.").Replace,
}

func damageFiles(host *lab.Host, damage func(string) string, paths ...string) {
	for _, path := range paths {
		if text, err := host.ReadFile(path); err == nil {
			host.WriteFile(path, damage(text))
		}
	}
}

func TestDelFreesAllWhateverIsGarbled(t *testing.T) {
	t.Parallel()
	all := []string{addressDir, cnistate.ClaimDir, savedDir, cnistate.AttachmentDir, cnistate.RuleDir}
	for name, damage := range damages {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			for i := range len(all) + 1 {
				dirs := all
				if i < len(all) {
					dirs = all[i : i+1]
				}
				p := n.addPod(hostPort(8080)...)
				damageFiles(n.Host, damage, n.files(dirs...)...)
				must(t, p.del())
				if found := n.leftovers(); len(found) > 0 {
					t.Fatalf("after damage in %s, left behind: %q", dirs, found)
				}
			}
		})
	}
}

func TestLivePodKeepsAnAddressWhoseFileIsDamaged(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	pods := []*pod{n.addPod(), n.addPod(), n.addPod(), n.addPod(), n.addPod()}
	n.WriteFile(addressDir+"/10.244.1.2", "")
	n.WriteFile(addressDir+"/10.244.1.3", "\xffgarbage")
	must(t, n.gc(pods...))
	if p := n.newPod(); p.add() == nil {
		t.Errorf("a sixth pod got %s", p.IPs)
	}
}

func TestHostPortOutlastsDamageToItsEntry(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	n := c.AddNode()
	first, second := n.AddPod(withHostPort(8080)), n.AddPod(withHostPort(8083))
	n.Agent.Stop()
	damageFiles(n.Host, damages["cut in half"], strings.Fields(n.Sh("ls %s/*.ports.json", cnistate.RuleDir))...)
	n.Agent.Start()
	n.Agent.WaitLog("is damaged")
	n.AddPod(withHostPort(8082)).Remove()
	c.Outside.WaitDial("tcp", at(n.IPs[0], 8080))

	first.Remove()
	n.WaitDial("tcp", localhost(8083))
	table := n.Sh("nft list table inet twill_cni")
	wantNoText(t, table, " . 8080", " . 8082", first.IPs[0].String()+":")
	second.Remove()
	wantNoText(t, n.Sh("nft list table inet twill_cni"), "dnat ip")
	n.Agent.WaitLog(`resolved subject="host port records"`)
}
