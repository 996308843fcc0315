package doctor

import (
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/linux/sysctl"
	"twill/internal/model"
	"twill/internal/ops/install"
	"twill/internal/status"
	"twill/subnet"
)

func nearlyFull(used, size int) bool { return size > 0 && used >= size-size/10 }

func (n *nodeState) checkAgent() status.Check {
	const check = "agent"
	if n.NoAgent != nil {
		return status.Failed(check, "%v; meanwhile nothing is repaired, and new nodes are not learned. "+
			"See `kubectl -n kube-flannel describe pods` or `systemctl status twill`", n.NoAgent)
	}
	var faults []string
	for _, problem := range n.Problems {
		if !model.IsPeerSubject(problem.Subject) {
			faults = append(faults, problem.Message)
		}
	}
	if len(faults) == 0 && n.Unready != "" {
		faults = append(faults, "not ready: "+n.Unready+"; if that lasts, read the agent's log")
	}
	return status.Checked(check, fmt.Sprintf("twill %s is ready on %s", n.Version, n.Node), faults...)
}

func (n *nodeState) checkLeases() status.Check {
	var faults []string
	for _, peer := range n.Peers {
		if peer.State != status.Programmed {
			faults = append(faults, fmt.Sprintf("%s is %s in %s: %s", peer.Name, peer.State, peer.Family, peer.Problem))
		}
	}
	return status.Checked("leases", "every peer is programmed", faults...)
}

func readNumber(name string) (int, error) {
	text, err := sysctl.Proc.Read(name)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(text)
}

func checkConntrack() status.Check {
	const check = "conntrack"
	used, usedErr := readNumber("net/netfilter/nf_conntrack_count")
	size, sizeErr := readNumber("net/netfilter/nf_conntrack_max")
	switch {
	case usedErr != nil || sizeErr != nil:
		return status.Checked(check, "not loaded")
	case nearlyFull(used, size):
		return status.Failed(check, "the connection table is nearly full (%d of %d), and a full one drops new connections; "+
			"raise net.netfilter.nf_conntrack_max, or kube-proxy's conntrack.maxPerCore", used, size)
	}
	return status.Checked(check, fmt.Sprintf("%d of %d connections", used, size))
}

func (n *nodeState) checkAddresses() status.Check {
	var found, faults []string
	for _, own := range n.Subnets {
		found = append(found, own.Range.String()+" has "+own.Usage())
		if nearlyFull(own.Used, own.Size) {
			faults = append(faults, fmt.Sprintf("the range %s is nearly full (%d of %d addresses), and then no pod can start; "+
				"lower the kubelet's maxPods, or give nodes larger podCIDRs", own.Range, own.Used, own.Size))
		}
	}
	return status.Checked("addresses", strings.Join(found, ", "), faults...)
}

func routesTo(addr netip.Addr, link kernel.Interface) bool {
	routes, err := netlink.RouteGet(addr.AsSlice())
	return err == nil && routes[0].LinkIndex == link.Index
}

// checkBridge sees that the pods that the plugin attached can still be reached.
func (n *nodeState) checkBridge() status.Check {
	const check = "bridge"
	records, _ := cnistate.Attachments() // What cannot be read cannot be checked.
	pods := 0
	for _, record := range records {
		veth, err := netlink.LinkByIndex(record.HostIndex)
		if err != nil || len(record.Addresses) == 0 || !n.IsLocal(record.Addresses[0].Addr()) {
			continue
		}
		pods++
		bridge, exists := n.Host.Interface(record.Bridge)
		if !exists || veth.Attrs().MasterIndex != bridge.Index {
			return status.Failed(check, "the pod at %s is not on %s any more; restart it", record.Addresses[0].Addr(), record.Bridge)
		}
		for _, address := range record.Addresses {
			if !routesTo(address.Addr(), bridge) {
				return status.Failed(check, "%s is down or has lost its route, so the pod at %s is cut off; %s", bridge.Name, address.Addr(), agentRepairs)
			}
		}
	}
	return status.Checked(check, fmt.Sprintf("every pod is attached (%d)", pods))
}

func (n *nodeState) checkOverlap() status.Check {
	var faults []string
	for _, u := range n.Underlay {
		link, _ := n.Host.Interface(u.Interface)
		for _, address := range link.Addresses {
			for _, network := range n.Networks {
				if subnet.FamilyOf(address.Addr()) == u.Family && network.Overlaps(address) {
					faults = append(faults, fmt.Sprintf("the pod network %s overlaps the underlay, %s on %s, so pods and machines hide each other; "+
						"give the cluster a pod network apart from the nodes'", network, address.Masked(), link.Name))
				}
			}
		}
	}
	return status.Checked("ranges", "the pod network is apart from the underlay", faults...)
}

// checkPlugin looks at what a runtime needs to start a pod. A node with no
// conflist for flannel is fine: Canal and Docker hosts have none.
func (n *nodeState) checkPlugin() status.Check {
	const check = "plugin"
	text, err := os.ReadFile(n.SubnetFile)
	if err == nil {
		_, err = subnet.ParseEnv(text)
	}
	if err != nil {
		return status.Failed(check, "pods cannot start without a sound %s (%v); the agent writes it once the node has a lease", n.SubnetFile, err)
	}
	files, err := install.Configs(n.CNIConfDir)
	if err != nil {
		return status.Failed(check, "%v; point --cni-conf-dir at the runtime's folder", err)
	}
	ours := slices.IndexFunc(files, func(file install.Config) bool { return file.Flannel })
	switch {
	case len(files) == 0 && n.Store == status.Kubernetes:
		return status.Failed(check, "%s holds no CNI configuration, so no pod can start; restart the agent's pod, or run `twill install`", n.CNIConfDir)
	case ours < 0:
		return status.Checked(check, "no conflist in "+n.CNIConfDir+" calls the flannel plugin")
	case ours > 0 && !strings.Contains(filepath.Base(files[0].Path), "multus"): // Multus goes first by design.
		return status.Failed(check, "the runtime takes the first CNI configuration by name, and %s comes before %s; remove it, and restart the pods that it attached",
			files[0].Path, filepath.Base(files[ours].Path))
	}
	// The agent's container cannot see the folder of plugins.
	if plugins, err := os.ReadDir(n.CNIBinDir); err == nil && !slices.ContainsFunc(plugins, func(e fs.DirEntry) bool { return e.Name() == "flannel" }) {
		return status.Failed(check, "%s has no flannel plugin, so no pod can start; restart the agent's pod, or run `twill install`", n.CNIBinDir)
	}
	return status.Checked(check, files[ours].Path+" is in use")
}
