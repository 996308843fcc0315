package bgp_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

// A routerConfig is what a test asks of either make of router.
type routerConfig struct {
	asn       uint32
	neighbors []neighbor
	password  string
	// originate lists prefixes to announce but not to route. Only BIRD does
	// this and what follows.
	originate []netip.Prefix
	multihop  bool
	// restarts asks neighbors to keep its routes while it is away.
	restarts bool
}

type neighbor struct {
	address netip.Addr
	asn     uint32
}

// A router is a routing daemon that writes to its host's kernel.
type router struct {
	*lab.Host
	daemon *lab.Process
	// describe prints the attributes of a route.
	describe func(prefix netip.Prefix) string
	// helping reports whether it is keeping stale routes for a neighbor.
	helping func() bool
}

type routerMake func(t *testing.T, host *lab.Host, config routerConfig) *router

// scratchDir is open to FRR's own user.
func scratchDir(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for _, path := range []string{filepath.Dir(dir), dir} {
		if err := os.Chmod(path, 0o777); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func bird(t *testing.T, host *lab.Host, config routerConfig) *router {
	t.Helper()
	var text strings.Builder
	fmt.Fprintf(&text, "router id 192.0.2.%d;\nlog stderr all;\nprotocol device {}\nprotocol direct { ipv4; ipv6; }\n", host.IPs[0].As16()[15])
	for _, family := range lab.DualStack {
		channel := strings.ToLower(family.String())
		fmt.Fprintf(&text, "protocol kernel { %s { export where source = RTS_BGP; }; }\nprotocol static { %[1]s { preference 50; };\n", channel)
		for _, prefix := range config.originate {
			if prefix.Addr().Is4() == (family == lab.IPv4) {
				fmt.Fprintf(&text, "route %s blackhole;\n", prefix)
			}
		}
		text.WriteString("}\n")
	}
	for _, n := range config.neighbors {
		fmt.Fprintf(&text, "protocol bgp { local as %d; neighbor %s as %d; passive; error wait time 1, 1;\n", config.asn, n.address, n.asn)
		if config.multihop {
			text.WriteString("multihop;\n")
		} else {
			text.WriteString("direct;\n")
		}
		if config.restarts {
			text.WriteString("graceful restart on; graceful restart time 600;\n")
		}
		if n.asn == config.asn {
			text.WriteString("rr client; default bgp_local_pref 200;\n")
		}
		if config.password != "" {
			fmt.Fprintf(&text, "password %q;\n", config.password)
		}
		for _, channel := range []string{"ipv4", "ipv6"} {
			fmt.Fprintf(&text, "%s { import all; export where source != RTS_DEVICE; next hop self; };\n", channel)
		}
		text.WriteString("}\n")
	}
	dir := t.TempDir()
	host.WriteFile(dir+"/bird.conf", text.String())
	client := sandbox.Tool(t, "birdc")
	ask := func(command string) (string, error) { return host.Exec(client, "-s", dir+"/socket", command) }
	daemon := host.Process(sandbox.Tool(t, "bird"), "-f", "-c", dir+"/bird.conf", "-s", dir+"/socket")
	daemon.Ready = func() error { _, err := ask("show status"); return err }
	daemon.Start()
	return &router{
		Host: host, daemon: daemon,
		describe: func(prefix netip.Prefix) string {
			answer, _ := ask("show route all " + prefix.String())
			return strings.NewReplacer(", ", ":", ",", ":").Replace(answer) // BIRD writes a community with commas.
		},
		helping: func() bool {
			answer, err := ask("show protocols all")
			return err != nil || strings.Contains(answer, "graceful restart active")
		},
	}
}

// frr reflects routes with their next hops unchanged, where bird puts its own.
func frr(t *testing.T, host *lab.Host, config routerConfig) *router {
	t.Helper()
	needRoot(t, "FRR needs to become its own user")
	var text strings.Builder
	fmt.Fprintf(&text, "router bgp %d\n bgp router-id 192.0.2.1\n no bgp ebgp-requires-policy\n coalesce-time 0\n", config.asn)
	for _, n := range config.neighbors {
		fmt.Fprintf(&text, " neighbor %s remote-as %d\n neighbor %[1]s passive\n", n.address, n.asn)
		if config.password != "" {
			fmt.Fprintf(&text, " neighbor %s password %s\n", n.address, config.password)
		}
	}
	for _, family := range []string{"ipv4", "ipv6"} {
		fmt.Fprintf(&text, " address-family %s unicast\n", family)
		for _, n := range config.neighbors {
			fmt.Fprintf(&text, "  neighbor %s activate\n", n.address)
			if n.asn == config.asn {
				fmt.Fprintf(&text, "  neighbor %s route-reflector-client\n", n.address)
			}
		}
		text.WriteString(" exit-address-family\n")
	}
	dir, shell := scratchDir(t), sandbox.Tool(t, "vtysh")
	ask := func(daemon, command string) (string, error) {
		return host.Exec(shell, "--vty_socket", dir, "-d", daemon, "-c", command)
	}
	start := func(name, config string) *lab.Process {
		host.WriteFile(dir+"/"+name+".conf", config)
		// FRR leaves a folder in /var/tmp for each process, so each gets its own.
		daemon := host.Process(sandbox.Tool(t, "unshare"), "--mount", "sh", "-c", `mount -t tmpfs tmpfs /var/tmp && exec "$@"`, "sh",
			sandbox.Tool(t, "/usr/lib/frr/"+name), "--config_file", dir+"/"+name+".conf", "--pid_file", dir+"/"+name+".pid",
			"--socket", dir+"/zserv", "--vty_socket", dir, "--vty_port", "0", "--log", "stdout")
		daemon.Ready = func() error { _, err := ask(name, "show version"); return err }
		daemon.Start()
		return daemon
	}
	start("zebra", "")
	return &router{
		Host: host, daemon: start("bgpd", text.String()),
		describe: func(prefix netip.Prefix) string {
			family := map[bool]string{true: "ipv4", false: "ipv6"}[prefix.Addr().Is4()]
			answer, _ := ask("bgpd", fmt.Sprintf("show bgp %s unicast %s", family, prefix))
			return answer
		},
		helping: func() bool {
			answer, err := ask("bgpd", "show bgp all json")
			return err != nil || strings.Contains(answer, `"stale"`)
		},
	}
}

func needRoot(t *testing.T, why string) {
	t.Helper()
	if uids, err := os.ReadFile("/proc/self/uid_map"); err != nil || !strings.Contains(string(uids), "4294967295") {
		sandbox.Missing(t, "root, which "+why)
	}
}
