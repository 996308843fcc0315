// Package backends holds every backend to one table of behaviours, on both stores.
package backends

import (
	"os"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/vm"
)

func TestMain(m *testing.M) {
	// The fast path doesn't carry the guest's tunnels. Loading it takes an emulated core
	// many seconds, and before Linux 6.6 its first attachment drops a packet or two.
	if vm.Inside() {
		_ = os.Setenv("TWILL_AGENT_FLAGS", "--fast-path=off")
	}
	lab.Main(m)
}

// A row is one way to set a backend up.
type row struct {
	name, backend string
	// families are the pods', and underlay the nodes' if they differ.
	families, underlay []lab.Family
	mtu                int
	// device is the first of its devices, if it has any.
	device string
	// routed says that the nodes are on different links.
	routed bool
	// othersRoute says that twill makes no routes, and so repairs none.
	othersRoute bool
	// agentForwards says that packets pass through the agent.
	agentForwards bool
	// flannel holds the families in which Flannel runs this backend too.
	flannel []lab.Family
	// flannelData is the form of the data that Flannel publishes, in both families.
	flannelData string
	// store, if set, is the only one for this row: two rows of one backend share
	// the stores out, because each cluster in a virtual machine costs seconds.
	store string
	flags []string
	// also checks what only this row does.
	also func(*pair)
}

const kubernetes, etcd = "kubernetes", "etcd"

// noFastPath is for rows that would turn it on only for one step. Loading it
// takes seconds under emulation, and Linux 6.1 drops a packet as it detaches.
var noFastPath = []string{"--fast-path=off"}

func directRouting(backend string) string {
	return `{"Type": "` + backend + `", "DirectRouting": true}`
}

func wireGuardIn(mode string) string { return `{"Type": "wireguard", "Mode": "` + mode + `"}` }

const (
	presharedKey = "dHdpbGwncyB0ZXN0cyBzaGFyZSB0aGlzIHNlY3JldCE="
	wireGuard    = `{"Type": "wireguard", "PSK": "` + presharedKey + `"}`
	extension    = `{
		"Type": "extension",
		"PreStartupCommand": "echo eth0",
		"SubnetAddCommand": "read dev; ip route replace $SUBNET via $PUBLIC_IP dev $dev && ip route replace $IPV6SUBNET via $PUBLIC_IPV6 dev $dev",
		"SubnetRemoveCommand": "ip route del $SUBNET via $PUBLIC_IP && ip route del $IPV6SUBNET via $PUBLIC_IPV6"
	}`
)

// everyKernel holds the rows that need no more of the kernel than twill itself does.
var everyKernel = []row{
	{
		name: "vxlan", backend: "vxlan", families: lab.DualStack, mtu: 1430, device: "flannel.1", routed: true, store: kubernetes,
		flannel: lab.DualStack, flannelData: `{"VNI":1,"VtepMAC":…} {"VNI":1,"VtepMAC":…}`,
	},
	{
		name: "vxlan direct", backend: directRouting("vxlan"), families: lab.DualStack, mtu: 1430, device: "flannel.1", routed: true,
		store: etcd, also: (*pair).tunnelsOnlyAcrossRouters,
	},
	{name: "host-gw", backend: "host-gw", families: lab.DualStack, mtu: 1500, flannel: lab.DualStack},
	{name: "udp", backend: "udp", families: lab.DualStack, mtu: 1472, device: "flannel0", routed: true, agentForwards: true, flannel: lab.IPv4Only},
	{name: "udp over IPv6", backend: "udp", families: lab.IPv6Only, mtu: 1452, device: "flannel0", agentForwards: true},
	{name: "alloc", backend: "alloc", families: lab.DualStack, mtu: 1500, routed: true, othersRoute: true, flannel: lab.IPv4Only},
	{name: "extension", backend: extension, families: lab.DualStack, mtu: 1500, othersRoute: true, flannel: lab.IPv4Only, flannelData: `"data"`},
}

// withModules holds the rows that need WireGuard, IPIP or GRE.
var withModules = []row{
	{
		name: "wireguard", backend: wireGuard, families: lab.DualStack, mtu: 1420, device: "flannel-wg", routed: true, flannel: lab.DualStack,
		flannelData: `{"PublicKey":…,"Port":51820} {"PublicKey":…,"Port":51821}`, store: kubernetes, also: (*pair).keepsWireGuardsState,
	},
	{
		name: "wireguard in mode ipv4", backend: wireGuardIn("ipv4"), families: lab.DualStack, underlay: lab.IPv4Only, mtu: 1420, device: "flannel-wg",
		store: etcd, also: func(p *pair) { p.hasOneWireGuardDevice(lab.IPv4) },
	},
	{name: "ipip", backend: "ipip", families: lab.IPv4Only, mtu: 1480, device: "flannel.ipip", routed: true, flannel: lab.IPv4Only, store: kubernetes},
	{
		name: "ipip direct", backend: directRouting("ipip"), families: lab.IPv4Only, mtu: 1480, device: "flannel.ipip", routed: true,
		store: etcd, also: (*pair).tunnelsOnlyAcrossRouters, flags: noFastPath,
	},
	{name: "gre", backend: "gre", families: lab.DualStack, underlay: lab.IPv4Only, mtu: 1476, device: "flannel.gre", routed: true, store: kubernetes},
	{
		name: "gre direct", backend: directRouting("gre"), families: lab.DualStack, underlay: lab.IPv4Only, mtu: 1476, device: "flannel.gre", routed: true,
		store: etcd, also: (*pair).tunnelsOnlyAcrossRouters, flags: noFastPath,
	},
}

// each runs a test for every row on its stores. They take turns, so that they share one API server.
func each(t *testing.T, rows []row, test func(*testing.T, row, lab.Options)) {
	for _, store := range []string{kubernetes, etcd} {
		t.Run(store, func(t *testing.T) {
			for _, r := range rows {
				if r.store != "" && r.store != store {
					continue
				}
				t.Run(r.name, func(t *testing.T) {
					test(t, r, lab.Options{Backend: r.backend, Families: r.families, Underlay: r.underlay, Flags: r.flags, Etcd: store == etcd})
				})
			}
		})
	}
}

func TestBehaviour(t *testing.T) {
	t.Parallel()
	each(t, everyKernel, behaves)
}

func TestBesideFlannel(t *testing.T) {
	lab.NeedFlannel(t)
	t.Parallel()
	each(t, sharedWithFlannel(everyKernel), worksBesideFlannel)
}

func TestBesideStandIn(t *testing.T) {
	t.Parallel()
	each(t, sharedWithFlannel(everyKernel), worksBesideStandIn)
}

// One virtual machine serves all of these, where this kernel lacks their modules.
func TestWithModules(t *testing.T) {
	t.Parallel()
	if lab.RerunFor(t, "wireguard", "ipip", "gre") {
		return
	}
	t.Run("behaviour", func(t *testing.T) { each(t, withModules, behaves) })
	t.Run("beside a stand-in for Flannel", func(t *testing.T) {
		rows := sharedWithFlannel(withModules)
		rows[0].store, rows[1].store = etcd, kubernetes
		each(t, rows, worksBesideStandIn)
	})
	t.Run("wireguard modes", wireGuardModes)
}

func TestWithModulesBesideFlannel(t *testing.T) {
	lab.NeedFlannel(t)
	t.Parallel()
	if lab.RerunFor(t, "wireguard", "ipip") {
		return
	}
	each(t, sharedWithFlannel(withModules), worksBesideFlannel)
}
