package migrate

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"twill/deploy"
)

type distribution struct {
	name string
	deploy.Distribution
}

// findDistribution returns the named profile, or else the one that the nodes show.
func findDistribution(name string, nodes []node) (distribution, error) {
	for _, n := range nodes {
		if name == "" {
			name = n.distribution()
		}
	}
	if name = strings.ToLower(name); name == "" {
		name = "generic"
	}
	profiles := deploy.Distributions()
	profile, known := profiles[name]
	if !known {
		return distribution{}, fmt.Errorf("--distribution: %q is not one of %s", name, strings.Join(slices.Sorted(maps.Keys(profiles)), ", "))
	}
	return distribution{name, profile}, nil
}

func (n node) distribution() string {
	info := n.Status.NodeInfo
	for _, name := range []string{"k3s", "rke2", "k0s"} {
		if strings.Contains(info.KubeletVersion, "+"+name) {
			return name
		}
	}
	switch {
	case strings.HasPrefix(info.OSImage, "Talos"):
		return "talos"
	case strings.HasPrefix(n.Spec.ProviderID, "kind://"):
		return "kind"
	case n.Metadata.Labels["microk8s.io/cluster"] == "true":
		return "microk8s"
	}
	return ""
}
