package doctor

import (
	"fmt"
	"strconv"

	"twill/internal/linux/sysctl"
	"twill/internal/model"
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
