package main

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"twill/backend"
	"twill/backend/catalog"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// A flannelFlag is one of Flannel's flags: its default there, another value,
// and the setting that it must reach.
type flannelFlag struct {
	name, fallback, value string
	// setting is nil for a flag that a subsystem keeps to itself, or that has nothing to set.
	setting func(*agentFlags) string
}

const noAddress = "invalid IP"

var flannelFlags = []flannelFlag{
	{"kube-subnet-mgr", "false", "true", func(f *agentFlags) string { return fmt.Sprint(f.store.useKubernetes) }},
	{"kube-api-url", "", "https://192.0.2.1:6443", func(f *agentFlags) string { return fmt.Sprint(f.store.apiURL) }},
	{"kubeconfig-file", "", "/etc/kubeconfig", func(f *agentFlags) string { return fmt.Sprint(f.store.kubeconfig) }},
	{"kube-annotation-prefix", "flannel.alpha.coreos.com", "example.com", func(f *agentFlags) string { return fmt.Sprint(f.store.kube.AnnotationPrefix) }},
	{"net-config-path", "/etc/kube-flannel/net-conf.json", "/etc/net.json", func(f *agentFlags) string { return fmt.Sprint(f.store.configPath) }},
	{"set-node-network-unavailable", "true", "false", func(f *agentFlags) string { return fmt.Sprint(f.store.kube.SetCondition) }},
	{"subnet-file", "/run/flannel/subnet.env", "/run/other.env", func(f *agentFlags) string { return fmt.Sprint(f.SubnetFile) }},
	{"iface", "", "eth1", func(f *agentFlags) string { return fmt.Sprint(f.Underlay.Interfaces) }},
	{"iface-regex", "", "^eth", func(f *agentFlags) string { return fmt.Sprint(f.Underlay.Patterns) }},
	{"iface-can-reach", noAddress, "192.0.2.1", func(f *agentFlags) string { return fmt.Sprint(f.Underlay.CanReach) }},
	{"public-ip", noAddress, "192.0.2.2", func(f *agentFlags) string { return fmt.Sprint(f.Underlay.Public[subnet.IPv4]) }},
	{"public-ipv6", noAddress, "2001:db8::2", func(f *agentFlags) string { return fmt.Sprint(f.Underlay.Public[subnet.IPv6]) }},
	{"ip-masq", "false", "true", nil},
	{"ip-masq-fully-random-disable", "false", "true", nil},
	{"iptables-forward-rules", "true", "false", nil},
	{"ip-blackhole-route", "false", "true", func(f *agentFlags) string { return fmt.Sprint(f.Blackhole) }},
	{"healthz-ip", noAddress, "127.0.0.1", func(f *agentFlags) string { return fmt.Sprint(f.healthIP) }},
	{"healthz-port", "0", "8081", func(f *agentFlags) string { return fmt.Sprint(f.healthPort) }},
	{"etcd-endpoints", "http://127.0.0.1:4001,http://127.0.0.1:2379", "https://a:1,https://b:2", func(f *agentFlags) string { return fmt.Sprint(f.store.etcdEndpoints) }},
	{"etcd-prefix", "/coreos.com/network", "/other", func(f *agentFlags) string { return fmt.Sprint(f.store.etcd.Prefix) }},
	{"etcd-keyfile", "", "/etc/key.pem", func(f *agentFlags) string { return fmt.Sprint(f.store.etcd.Server.KeyFile) }},
	{"etcd-certfile", "", "/etc/cert.pem", func(f *agentFlags) string { return fmt.Sprint(f.store.etcd.Server.CertFile) }},
	{"etcd-cafile", "", "/etc/ca.pem", func(f *agentFlags) string { return fmt.Sprint(f.store.etcd.Server.CAFile) }},
	{"etcd-username", "", "network", func(f *agentFlags) string { return fmt.Sprint(f.store.etcd.Server.Username) }},
	{"etcd-password", "", "-starts-with-a-dash", func(f *agentFlags) string { return fmt.Sprint(f.store.etcd.Server.Password) }},
	{"subnet-lease-renew-margin", "60", "90", func(f *agentFlags) string { return fmt.Sprint(f.store.renewMinutes) }},
	{"v", "0", "4", func(f *agentFlags) string { return fmt.Sprint(f.verbosity) }},
	{"iptables-resync", "5", "30", nil},
	{"vmodule", "", "kube=4", nil},
	{"log_backtrace_at", "", "main.go:1", nil},
}

func parseAgentFlags(t *testing.T, args ...string) (*agentFlags, *pflag.FlagSet) {
	t.Helper()
	var parsed agentFlags
	flags := pflag.NewFlagSet("twill", pflag.ContinueOnError)
	parsed.bind(flags)
	if err := flags.Parse(doubleDashes(flags, args)); err != nil || flags.NArg() > 0 {
		t.Fatalf("%q: %v, with %q left over", args, err, flags.Args())
	}
	if err := readEnvironment(flags); err != nil {
		t.Fatal(err)
	}
	return &parsed, flags
}

func (f flannelFlag) expect(t *testing.T, want string, args ...string) {
	t.Helper()
	parsed, flags := parseAgentFlags(t, args...)
	got := flags.Lookup(f.name).Value.String()
	if f.setting != nil {
		got = strings.Trim(f.setting(parsed), "[]")
	}
	if got != want {
		t.Errorf("with %q the setting is %q, want %q", args, got, want)
	}
}

func TestEveryFlannelFlagAndVariable(t *testing.T) {
	for _, flag := range flannelFlags {
		t.Run(flag.name, func(t *testing.T) {
			variable := "FLANNELD_" + strings.ToUpper(strings.ReplaceAll(flag.name, "-", "_"))
			t.Setenv(variable, "")
			flag.expect(t, flag.fallback)
			for _, spelling := range []string{"-" + flag.name, "--" + flag.name} {
				flag.expect(t, flag.value, spelling+"="+flag.value)
				switch flag.value {
				case "true":
					flag.expect(t, flag.value, spelling)
				case "false":
				default:
					flag.expect(t, flag.value, spelling, flag.value)
				}
			}
			t.Setenv(variable, flag.value)
			flag.expect(t, flag.value)
		})
	}
}

// The other variables with no flag need an API server, and are in test/stores.
func TestWireGuardKeyFileVariable(t *testing.T) {
	folder := t.TempDir() // It is no key, so the backend stops there and names it.
	t.Setenv("WIREGUARD_KEY_FILE", folder)
	made, _, err := catalog.New(&subnet.Config{BackendType: "wireguard"})
	if err == nil {
		_, err = made.(backend.Stateful).Start(subsystem.Env{Paths: subsystem.Paths{StateDir: t.TempDir()}})
	}
	if err != nil {
		t.Fatal(err)
	}
	if _, err := made.PlanNode(model.Node{}, backend.Found{}); !strings.Contains(fmt.Sprint(err), "private key from "+folder) {
		t.Errorf("the key is not read from %s: %v", folder, err)
	}
}

func TestInterfaceFlagsRepeat(t *testing.T) {
	parsed, _ := parseAgentFlags(t, "-iface=a", "--iface", "b", "-iface-regex=c{1,2}", "--iface-regex=d")
	got := parsed.Underlay
	if text := fmt.Sprint(got.Interfaces, got.Patterns); text != "[a b] [c{1,2} d]" {
		t.Errorf("got %s", text)
	}
}

// printed runs a command line that starts no agent.
func printed(t *testing.T, args ...string) string {
	t.Helper()
	var output bytes.Buffer
	root := rootCommand()
	root.SetOut(&output)
	root.SetArgs(doubleDashes(root.Flags(), args))
	if err := root.Execute(); err != nil {
		t.Fatal(err)
	}
	return output.String()
}

func TestVersionFlag(t *testing.T) {
	for _, spelling := range []string{"-version", "--version"} {
		if got := printed(t, spelling); got != version+"\n" {
			t.Errorf("%s prints %q", spelling, got)
		}
	}
}

func TestHelpHoldsNoPassword(t *testing.T) {
	t.Setenv("FLANNELD_ETCD_PASSWORD", "hunter2")
	if help := printed(t, "--etcd-password=hunter2", "--help"); strings.Contains(help, "hunter2") || !strings.Contains(help, "--etcd-password") {
		t.Errorf("the help is:\n%s", help)
	}
}
