package cni_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/install"
	"twill/internal/cni/rules"
	cnisandbox "twill/internal/cni/sandbox"
	"twill/internal/kernel"
	"twill/internal/lab"
)

func (n *node) install(args ...string) (string, error) {
	return n.Exec(lab.Binary("twill"), append([]string{"install"}, args...)...)
}

func (n *node) mustInstall(args ...string) string {
	n.t.Helper()
	return n.Run(lab.Binary("twill"), append([]string{"install"}, args...)...)
}

func TestInstallLeavesOtherPluginsTheirNames(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Sh("cd %s; rm *; echo theirs >bridge; echo theirs >flannel; ln -s /absent portmap; cp %s tuning; echo older >>tuning", lab.PluginDir, lab.Binary("twill-cni"))
	wantText(t, n.mustInstall(), "left to the plugins already there: bridge, portmap")
	same := n.Sh("cd %s; for f in *; do cmp -s $f %s && echo $f; done | xargs", lab.PluginDir, lab.Binary("twill-cni"))
	wantEqual(t, "twill's plugins", same, "flannel host-local loopback macvlan tuning twill-bridge\n")
	wantEqual(t, "the conflist", n.Sh("cat %s", lab.ConflistPath), install.DefaultConflist)
	n.addPod(hostPort(8080)...)

	// A second run has nothing to write, so the runtime sees no change.
	const files = "ls -Ai /opt/cni/bin /etc/cni/net.d"
	before := n.Sh(files)
	n.mustInstall()
	wantEqual(t, "the files", n.Sh(files), before)
}

func TestInstallIsAtomic(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Sh("cp %s /run/newer; echo newer >>/run/newer", lab.Binary("twill-cni"))
	n.mustInstall()
	p, done := n.newPod(), make(chan error)
	go func() {
		_, err := n.install("--plugin=/run/newer")
		done <- err
	}()
	for installing := true; installing; {
		select {
		case err := <-done:
			must(t, err)
			installing = false
		default:
		}
		_, err := p.call("flannel", "VERSION", "")
		must(t, err)
	}
	n.Run("cmp", "/run/newer", lab.PluginDir+"/flannel")
}

func TestInstallChecksTheConflist(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Sh("rm -r %s", lab.PluginDir)
	n.WriteFile("/run/conflist", "{\n\"name\": \"cbr0\",,")
	output, err := n.install("--conflist=/run/conflist")
	wantEqual(t, "it failed", err != nil, true)
	wantText(t, output, "/run/conflist: line 2")
	wantEqual(t, "the number of files", len(n.files("/opt/cni", "/etc/cni")), 0)

	const tutorial = `{"name": "cbr0", "version": "0.3.1", "plugins": [{"type": "flannel", "delegate": {"harpinMode": true}}, {"type": "Portmap"}]}`
	n.WriteFile("/run/conflist", "\uFEFF"+tutorial)
	wantText(t, n.mustInstall("--conflist=/run/conflist", "--skip-plugin"),
		`write "portmap"`, `"version" is ignored; the nearest known key is "cniVersion"`, `"plugins[0].delegate.harpinMode" is ignored; the nearest known key is "hairpinMode"`)
	wantEqual(t, "the files", strings.Join(n.files("/opt/cni", "/etc/cni"), " "), lab.ConflistPath)
	wantEqual(t, "the conflist", n.Sh("cat %s", lab.ConflistPath), tutorial)
}

func TestRemovingThePluginLeavesPodsToTheReferencePlugins(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	n.mustInstall()
	n.useReference("bridge")
	p := n.addPod(hostPort(8080)...)
	n.Must(func() error {
		used, size, err := hostlocal.Usage("", "cbr0", kernel.Prefix(&p.result.IPs[0].Address).Masked())
		wantEqual(t, "the addresses used and in all", [2]int{used, size}, [2]int{1, 253})
		err = errors.Join(err, rules.RemoveAll(cnisandbox.Sysctl), flannel.HandBack(flannel.DefaultDataDir), hostlocal.RemoveIndex(hostlocal.DefaultDataDir))
		_, removeErr := install.RemovePlugins(lab.PluginDir)
		return errors.Join(err, removeErr, os.RemoveAll("/run/flannel"))
	})
	wantEqual(t, "what is left", n.Sh("ls %s; nft list ruleset; cat /proc/sys/net/ipv4/conf/cni0/route_localnet", lab.PluginDir), "bridge\n0\n")

	n.useReference("host-local")
	saved := n.Sh("cat %[1]s/*; rm %[1]s/*", savedDir)
	wantText(t, saved, `"type":"bridge"`)
	_, err := p.call("bridge", "DEL", saved)
	must(t, err)
	n.wantClean()
}
