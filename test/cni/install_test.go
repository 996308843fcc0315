package cni_test

import (
	"strings"
	"testing"

	"twill/internal/cnistate"
	"twill/internal/lab"
	"twill/internal/ops/install"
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
	wantEqual(t, "twill's plugins", same, "bandwidth flannel host-local loopback macvlan static tuning twill-bridge\n")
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
	p, done := n.newPod(), make(chan error, 1)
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

func TestGoingBackLeavesADeadPodToTheReferencePlugins(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.version = referenceVersion
	n.Sh("rm %s/*", lab.PluginDir)
	n.useReference(cnistate.SharedPluginNames...)
	n.mustInstall()
	p := n.addPod(hostPort(8080)...)
	p.vanish()

	n.Sh("rm %s/flannel", lab.PluginDir) // Flannel's DaemonSet puts its own there.
	n.Run(lab.Binary("twill"), "uninstall", "--to-flannel", "--force")
	wantEqual(t, "what is left", n.Sh("ls %s | xargs; nft list ruleset; cat /proc/sys/net/ipv4/conf/cni0/route_localnet", lab.PluginDir),
		"bandwidth bridge host-local loopback macvlan portmap static tuning\n0\n")

	saved := n.Sh("cat %[1]s/*; rm %[1]s/*", savedDir)
	wantText(t, saved, `"type":"bridge"`)
	p.NetNS = ""
	_, err := p.call("bridge", "DEL", saved)
	must(t, err)
	n.wantClean()
}

func TestWhatFailsEveryAddIsRefusedAndNamed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Sh("rm %s/*", lab.PluginDir)
	n.useReference("ptp")
	n.mustInstall()
	conflist := func(plugins string) string {
		return `{"name": "cbr0", "cniVersion": "1.1.0", "plugins": [` + plugins + `]}`
	}
	conditions := flannelAlone + "," + portmapWith(`"conditionsV4": ["!", "-d", "192.0.2.0/24"]`)
	for plugins, want := range map[string]string{
		conditions: "plugins[1]: conditionsV4",
		`{"type": "flannel", "delegate": {"mtu": "1400"}}`:             "plugins[0]: delegate: mtu",
		`{"type": "flannel", "delegate": {"name": "other"}}`:           "delegate.name",
		`{"type": "flannel", "ipam": {"routes": [{"dst": "all"}]}}`:    "ipam.routes",
		`{"type": "flannel", "ipam": {"type": "whereabouts"}}`:         `plugins[0].ipam: there is no plugin "whereabouts"`,
		`{"type": "flannel", "delegate": {"type": "ipvlan"}}`:          `plugins[0].delegate: there is no plugin "ipvlan"`,
		`{"type": "flannel", "delegate": {"type": "ptp"}}`:             "the conflist asks for 1.1.0",
		flannelAlone + `, {"type": "firewall"}`:                        `plugins[1]: there is no plugin "firewall"`,
		flannelAlone + `, {"type": "tuning", "sysctl": {"vm.a": "1"}}`: "not under net",
		portmapEntry + "," + flannelAlone:                              "plugins[0]: prevResult",
	} {
		n.WriteFile("/run/conflist", conflist(plugins))
		output, err := n.install("--conflist=/run/conflist")
		wantEqual(t, plugins+": install failed", err != nil, true)
		wantText(t, output, want)
		wantNoText(t, n.Sh("cat %s", lab.ConflistPath), plugins)

		n.WriteFile(lab.ConflistPath, conflist(plugins))
		output, _ = n.Exec(lab.Binary("twill"), "doctor")
		wantText(t, output, want)
		n.use(plugins)
		wantEqual(t, plugins+": ADD failed", n.newPod().add() != nil, true)
	}

	// The node's own plugins, in this folder or another, may know more than twill's.
	n.useReference("portmap")
	n.WriteFile("/run/conflist", strings.Replace(conflist(conditions+`, {"type": "firewall"}`), "1.1.0", referenceVersion, 1))
	n.mustInstall("--conflist=/run/conflist", "--plugins-elsewhere=firewall")
	// So a takeover accepts the conflist that a node runs already.
	n.mustInstall("--conflist=/run/conflist")
}
