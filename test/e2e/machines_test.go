//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

const (
	// podNetwork is not Flannel's default, so the agent must find it.
	podNetwork = "10.42.0.0/16"
	pauseImage = "localhost/pause:e2e"
	// A machine acts on a connection to one of these.
	powerPort, k3sPort = 9, 10
)

// A setup says what the nodes have beside twill's image.
type setup struct {
	archives []string
	// k3sFlannel names Flannel's binaries, for the nodes to run as k3s does.
	k3sFlannel string
}

// startMachines makes a cluster of two virtual machines, each with kubelet,
// containerd, kube-proxy and AppArmor, under a control plane that runs natively.
func startMachines(t *testing.T, s setup) *cluster {
	t.Helper()
	for _, tool := range []string{"kubectl", "kubelet", "kube-proxy", "containerd", "ctr", "runc", "apparmor_parser", "mkfs.ext4"} {
		sandbox.Tool(t, tool)
	}
	plane := startControlPlane(t)
	joinUnderlay(t, plane.Underlay)

	image := filepath.Join(*dist, "twill-image-amd64.tar")
	archives := slices.Concat(s.archives, []string{image, writePauseImage(t, image)})
	machines := map[string]*machine{}
	for name, kernel := range map[string]vm.Kernel{"node1": vm.Linux61, "node2": vm.Linux612} {
		machines[name] = newMachine(t, plane, name, kernel, s)
		machines[name].boot(archives...)
	}

	c := &cluster{
		kubeconfig: plane.API.Kubeconfig,
		knownNodes: true,
		reboot:     func(t *testing.T, node string) { machines[node].reboot(t) },
	}
	eventually(t, func() error {
		for _, m := range machines {
			m.mustBeRunning(t)
		}
		_, err := c.try("get", "nodes", "node1", "node2")
		return err
	})
	return c
}

// startControlPlane adds to the lab's API server what kubeadm would.
func startControlPlane(t *testing.T) *lab.Cluster {
	t.Helper()
	c := lab.New(t, lab.Options{APIServerFlags: []string{"--kubelet-preferred-address-types=InternalIP"}})
	common := []string{"--kubeconfig=" + c.API.Kubeconfig, "--leader-elect=false", "--secure-port=0"}
	c.Outside.Process(sandbox.Tool(t, "kube-scheduler"), common...).Start()
	c.Outside.Process(sandbox.Tool(t, "kube-controller-manager"), append(common,
		"--allocate-node-cidrs", "--cluster-cidr="+podNetwork,
		"--root-ca-file="+c.API.CertFile, "--service-account-private-key-file="+c.API.KeyFile,
		"--node-monitor-grace-period="+patience.String(),
	)...).Start()

	_, err := c.Kube.CoreV1().ConfigMaps("kube-system").Create(t.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "kubeadm-config"},
		Data:       map[string]string{"ClusterConfiguration": "networking:\n  podSubnet: " + podNetwork + "\n"},
	}, metav1.CreateOptions{})
	must(t, err)
	return c
}

// joinUnderlay puts the test's own process beside the nodes, as it would be
// with any other provider.
func joinUnderlay(t *testing.T, underlay *lab.Segment) {
	t.Helper()
	run(t, "ip", "link", "add", "eth0", "up", "type", "veth", "peer", "tester", "netns", underlay.Switch.Path())
	t.Cleanup(func() { run(t, "ip", "link", "delete", "eth0") })
	run(t, "ip", "address", "add", underlay.Reserve()[0].String()+"/24", "dev", "eth0")
	underlay.Switch.Sh("ip link set tester master %s up", lab.Bridge)
}

// writePauseImage makes the image that holds a pod's namespaces, from the layer
// of twill's that has BusyBox.
func writePauseImage(t *testing.T, twillArchive string) string {
	t.Helper()
	twill, err := tarball.ImageFromPath(twillArchive, nil)
	must(t, err)
	layers, err := twill.Layers()
	must(t, err)
	pause, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: "amd64", RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Entrypoint: []string{"/bin/sleep", "365d"}},
	})
	must(t, err)
	pause, err = mutate.AppendLayers(pause, layers[0])
	must(t, err)
	path := filepath.Join(t.TempDir(), "pause.tar")
	must(t, tarball.WriteToFile(path, name.MustParseReference(pauseImage), pause))
	return path
}

// A machine is a node, across its boots.
type machine struct {
	t       *testing.T // the test that owns the cluster
	name    string
	addr    netip.Addr
	options vm.Options
	guest   *vm.Guest
	stopped chan error
}

func newMachine(t *testing.T, c *lab.Cluster, name string, kernel vm.Kernel, s setup) *machine {
	t.Helper()
	dir, addr := t.TempDir(), c.Underlay.Reserve()[0]
	disk := filepath.Join(dir, "disk")
	run(t, "mkfs.ext4", "-q", "-E", "lazy_itable_init=0", disk, "4G")
	m := &machine{t: t, name: name, addr: addr, options: vm.Options{
		Kernel:     kernel,
		Namespace:  c.Underlay.Switch,
		Taps:       []string{c.Underlay.AddTap()},
		KernelArgs: []string{"apparmor=1"},
		QEMUArgs:   []string{"-drive", "if=virtio,format=raw,cache=unsafe,file=" + disk},
		Env: []string{
			"NODE=" + name, "ADDRESS=" + addr.String(), "GATEWAY=" + c.Underlay.Gateway(lab.IPv4).String(),
			"KUBECONFIG=" + c.API.Kubeconfig, "POD_NETWORK=" + podNetwork, "PAUSE_IMAGE=" + pauseImage,
			"LOGS=" + dir, fmt.Sprint("POWER_PORT=", powerPort), fmt.Sprint("K3S_PORT=", k3sPort), "K3S_FLANNEL=" + s.k3sFlannel,
		},
	}}
	t.Cleanup(func() {
		if t.Failed() {
			logs, _ := exec.Command("sh", "-c", `tail -n 30 "$0"/*.log | cut -c -400`, dir).CombinedOutput() // Any error is in there.
			t.Logf("%s:\n%s", name, logs)
		}
	})
	return m
}

func (m *machine) boot(archives ...string) {
	m.options.Command = append([]string{"testdata/node.sh"}, archives...)
	guest, stopped := vm.Start(m.t, m.options), make(chan error, 1)
	m.guest, m.stopped = guest, stopped
	go func() { stopped <- guest.Wait() }()
	m.t.Cleanup(func() {
		if m.t.Failed() {
			m.t.Logf("the console of %s:\n%s", m.name, strings.TrimSpace(guest.Console()))
		}
	})
}

func (m *machine) mustBeRunning(t *testing.T) {
	t.Helper()
	select {
	case err := <-m.stopped:
		t.Fatalf("%s stopped: %v", m.name, err)
	default:
	}
}

func (m *machine) reboot(t *testing.T) {
	t.Helper()
	signal(t, m.addr, powerPort)
	must(t, <-m.stopped)
	m.boot()
}

func signal(t *testing.T, machine netip.Addr, port uint16) {
	t.Helper()
	conn, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(netip.AddrPortFrom(machine, port)))
	must(t, err)
	must(t, conn.Close())
}
