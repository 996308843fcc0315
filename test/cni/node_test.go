// Package cni_test runs the real plugin as a container runtime would, on nodes
// made of namespaces. Most tests need no agent, and write subnet.env themselves.
package cni_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/linux/kernel"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	dualStackEnv = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\n" +
		"FLANNEL_IPV6_NETWORK=fd00:244::/48\nFLANNEL_IPV6_SUBNET=fd00:244:0:1::1/64\nFLANNEL_MTU=1430\nFLANNEL_IPMASQ=true\n"
	// fivePodEnv has addresses for five pods.
	fivePodEnv = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/29\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n"

	flannelWithPorts = `{"type": "flannel", "strictCheck": true, "capabilities": {"portMappings": true}, "delegate": {"hairpinMode": true, "isDefaultGateway": true}}`
	flannelAlone     = `{"type": "flannel", "strictCheck": true, "delegate": {"hairpinMode": true, "isDefaultGateway": true}}`
	portmapEntry     = `{"type": "portmap", "capabilities": {"portMappings": true}}`

	addressDir   = "/var/lib/cni/networks/cbr0"
	savedDir     = "/var/lib/cni/flannel"
	referenceDir = "/usr/lib/cni"
)

// A node has twill's plugin under every name, the default conflist, and a
// dual-stack subnet.env.
type node struct {
	*lab.Host
	t *testing.T
	// These make up the conflist.
	network, version string
	plugins          []string
	log              lockedBuffer
}

func newNode(t *testing.T) *node {
	t.Helper()
	n := &node{Host: lab.NewHost(t, "node", sandbox.NewHost(t)), t: t, network: "cbr0", version: "1.1.0", plugins: []string{flannelWithPorts}}
	n.WriteFile(lab.SubnetEnvPath, dualStackEnv)
	for _, name := range []string{"flannel", "twill-bridge", "bridge", "host-local", "portmap", "macvlan", "tuning", "loopback", "bandwidth", "static"} {
		n.link(name, lab.Binary("twill-cni"))
	}
	return n
}

func (n *node) link(name, program string) {
	n.t.Helper()
	n.Must(func() error {
		path := filepath.Join(lab.PluginDir, name)
		return errors.Join(os.MkdirAll(lab.PluginDir, 0o755), os.RemoveAll(path), os.Symlink(program, path))
	})
}

// useReference puts Debian's build of some reference plugins in place of twill's.
func (n *node) useReference(names ...string) {
	n.t.Helper()
	for _, name := range names {
		path := filepath.Join(referenceDir, name)
		if _, err := os.Stat(path); err != nil {
			sandbox.Missing(n.t, path+", from the package containernetworking-plugins")
		}
		n.link(name, path)
	}
}

func (n *node) useTwill(names ...string) {
	n.t.Helper()
	for _, name := range names {
		n.link(name, lab.Binary("twill-cni"))
	}
}

func (n *node) use(plugins ...string) { n.plugins = plugins }

// connect gives the node an eth0, and returns the machine at its other end,
// which has a route to the pods.
func (n *node) connect() *lab.Host {
	n.t.Helper()
	outside := lab.NewHost(n.t, "outside", sandbox.NewNet(n.t), netip.MustParseAddr("192.168.7.1"), netip.MustParseAddr("fd07::1"))
	n.IPs = []netip.Addr{netip.MustParseAddr("192.168.7.2"), netip.MustParseAddr("fd07::2")}
	wire := netlink.NewVeth(netlink.NewLinkAttrs())
	wire.Name, wire.PeerName, wire.PeerNamespace = "eth0", "eth0", netlink.NsFd(outside.Fd())
	must(n.t, n.Netlink().LinkAdd(wire))
	for host, ends := range map[*lab.Host][2]int{n.Host: {2, 1}, outside: {1, 2}} {
		host.Sysctl("net/ipv6/conf/eth0/accept_dad", "0")
		host.Sh(`ip -batch - <<-END
			link set eth0 up
			address add 192.168.7.%[1]d/24 dev eth0
			address add fd07::%[1]d/64 dev eth0 nodad
			route add default via 192.168.7.%[2]d
			route add default via fd07::%[2]d
		END`, ends[0], ends[1])
	}
	lab.Reach(n.t, outside, n.Host)
	return outside
}

type lockedBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (n *node) runtime(f func(context.Context, *libcni.CNIConfig, *libcni.NetworkConfigList) error) error {
	list, err := libcni.NetworkConfFromBytes(fmt.Appendf(nil,
		`{"name": %q, "cniVersion": %q, "plugins": [%s]}`, n.network, n.version, strings.Join(n.plugins, ",")))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	cni := libcni.NewCNIConfigWithCacheDir([]string{lab.PluginDir}, "/run/runtime", &invoke.DefaultExec{RawExec: &invoke.RawExec{Stderr: &n.log}})
	return n.Do(func() error { return f(ctx, cni, list) })
}

// gc collects all but some pods, with no help from the runtime's own cache.
func (n *node) gc(keep ...*pod) error {
	args := &libcni.GCArgs{ValidAttachments: []types.GCAttachment{}}
	for _, p := range keep {
		args.ValidAttachments = append(args.ValidAttachments, types.GCAttachment{ContainerID: p.ContainerID, IfName: p.IfName})
	}
	return n.runtime(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return errors.Join(os.RemoveAll("/run/runtime"), cni.GCNetworkList(ctx, list, args))
	})
}

func (n *node) status() error {
	return n.runtime(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.GetStatusNetworkList(ctx, list)
	})
}

// files lists the files under some folders.
func (n *node) files(dirs ...string) (paths []string) {
	n.t.Helper()
	n.Must(func() error {
		for _, dir := range dirs {
			err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && !entry.IsDir() {
					paths = append(paths, path)
				}
				return err
			})
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return nil
	})
	return paths
}

// leftovers lists the files, links and rules that only a pod should have.
func (n *node) leftovers() (found []string) {
	n.t.Helper()
	for _, path := range n.files("/var/lib/cni", "/run/flannel", "/run/cni") {
		name := filepath.Base(path)
		if !slices.Contains([]string{"lock", ".lock", "subnet.env"}, name) && !strings.HasPrefix(name, "last_reserved_ip.") && !strings.HasSuffix(name, ".loopback.json") {
			found = append(found, path)
		}
	}
	found = append(found, n.veths()...)
	conn, err := nftables.New(nftables.WithNetNSFd(n.Fd()))
	must(n.t, err)
	chains, err := conn.ListChains()
	must(n.t, err)
	for _, chain := range chains {
		if strings.HasPrefix(chain.Name, "nat_") || chain.Name == "mac_guard" {
			found = append(found, "chain "+chain.Name)
		}
	}
	return found
}

// veths lists the pods' links on the node.
func (n *node) veths() (names []string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		links, err := n.Netlink().LinkList()
		names = nil
		for _, link := range links {
			if name := link.Attrs().Name; strings.HasPrefix(name, "veth") || strings.HasPrefix(name, "bwp") {
				names = append(names, name)
			}
		}
		return err
	})
	return names
}

func (n *node) wantClean() {
	n.t.Helper()
	if found := n.leftovers(); len(found) > 0 {
		n.t.Fatalf("left behind: %q", found)
	}
}

type pod struct {
	*lab.Host
	libcni.RuntimeConf
	node   *node
	result *current.Result
}

// A port is a host port that leads to a pod's echo server.
type port struct {
	HostPort      int    `json:"hostPort"`
	ContainerPort int    `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP,omitempty"`
}

// hostPort maps a port for both TCP and UDP.
func hostPort(number int) []port {
	return []port{{number, lab.EchoPort, "tcp", ""}, {number, lab.EchoPort, "udp", ""}}
}

var lastPod atomic.Int32

func (n *node) newPod(ports ...port) *pod {
	n.t.Helper()
	name := fmt.Sprintf("pod%04d", lastPod.Add(1))
	p := &pod{Host: lab.NewHost(n.t, name, sandbox.NewNet(n.t)), node: n}
	p.RuntimeConf = libcni.RuntimeConf{ContainerID: name, NetNS: p.Path(), IfName: "eth0", CapabilityArgs: map[string]any{}}
	if ports != nil {
		p.CapabilityArgs["portMappings"] = ports
	}
	return p
}

func (n *node) addPod(ports ...port) *pod {
	n.t.Helper()
	p := n.newPod(ports...)
	must(n.t, p.add())
	return p
}

// withInterface returns another attachment of the same container.
func (p *pod) withInterface(name string) *pod {
	other := *p
	other.IfName = name
	return &other
}

func (p *pod) add() error {
	return p.node.runtime(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		result, err := cni.AddNetworkList(ctx, list, &p.RuntimeConf)
		if err == nil {
			p.result, err = current.NewResultFromResult(result)
		}
		if err == nil && p.IfName == "eth0" {
			p.IPs = p.addresses()
		}
		return err
	})
}

func (p *pod) addresses() (addrs []netip.Addr) {
	for _, ip := range p.result.IPs {
		addrs = append(addrs, kernel.Addr(ip.Address.IP))
	}
	return addrs
}

func (p *pod) del() error {
	return p.node.runtime(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.DelNetworkList(ctx, list, &p.RuntimeConf)
	})
}

func (p *pod) check() error {
	return p.node.runtime(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.CheckNetworkList(ctx, list, &p.RuntimeConf)
	})
}

// veth names the node's end of a bridged pod's interface.
func (p *pod) veth() string { return p.result.Interfaces[1].Name }

// vanish ends a bridged pod without DEL.
func (p *pod) vanish() {
	p.node.t.Helper()
	p.Close()
	lab.Eventually(p.node.t, func() error {
		if slices.Contains(p.node.veths(), p.veth()) {
			return fmt.Errorf("%s is still there", p.veth())
		}
		return nil
	})
}

// command returns a plugin's invocation for the pod, to be run on the node.
func (p *pod) command(plugin, command, config string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(lab.PluginDir, plugin))
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"), "CNI_PATH=" + lab.PluginDir, "CNI_COMMAND=" + command,
		"CNI_CONTAINERID=" + p.ContainerID, "CNI_NETNS=" + p.NetNS, "CNI_IFNAME=" + p.IfName,
	}
	cmd.Stdin, cmd.Stderr = strings.NewReader(config), &p.node.log
	return cmd
}

// call runs a plugin with no library in between to check or tidy anything.
func (p *pod) call(plugin, command, config string) (output []byte, err error) {
	err = p.node.Do(func() (err error) {
		output, err = p.command(plugin, command, config).Output()
		return err
	})
	if reported := new(types.Error); err != nil && json.NewDecoder(bytes.NewReader(output)).Decode(reported) == nil {
		return nil, reported
	}
	return output, err
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError checks an error's code, and that its text has each of some words.
func wantError(t *testing.T, err error, code uint, words ...string) {
	t.Helper()
	reported, ok := errors.AsType[*types.Error](err)
	if !ok || reported.Code != code {
		t.Fatalf("got %#v (%[1]v), want an error with code %d", err, code)
	}
	wantText(t, reported.Error(), words...)
}

func wantText(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q is not in:\n%s", word, text)
		}
	}
}

func wantNoText(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if strings.Contains(text, word) {
			t.Errorf("%q is in:\n%s", word, text)
		}
	}
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

// wantNoAnswer checks that an exchange fails. Pair it with one that succeeds.
func wantNoAnswer(t *testing.T, from *lab.Host, protocol string, to netip.AddrPort) {
	t.Helper()
	if _, err := from.DialWithin(150*time.Millisecond, protocol, to); err == nil {
		t.Errorf("%s reaches %s over %s", from, to, protocol)
	}
}

func linkOf(t *testing.T, host *lab.Host, name string) *netlink.LinkAttrs {
	t.Helper()
	link, err := host.Netlink().LinkByName(name)
	must(t, err)
	return link.Attrs()
}

// concurrently runs count calls at once, and fails the test if any fails.
func concurrently(t *testing.T, count int, call func(int) error) {
	t.Helper()
	errs := make([]error, count)
	var group sync.WaitGroup
	for i := range count {
		group.Go(func() { errs[i] = call(i) })
	}
	group.Wait()
	must(t, errors.Join(errs...))
}
