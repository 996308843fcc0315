package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"

	"sigs.k8s.io/yaml"

	"twill/internal/kubeapi"
	"twill/subnet"
)

const kubeadmConfigPath = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config"

// flannelNetwork is what Flannel's manifest assumes.
var flannelNetwork = netip.MustParsePrefix("10.244.0.0/16")

// discoverConfig completes a configuration that leaves the pod networks to the
// cluster. podCIDRs are this node's.
func discoverConfig(ctx context.Context, client *kubeapi.Client, given *subnet.Config, podCIDRs [2]netip.Prefix) (*subnet.Config, error) {
	networks, err := kubeadmNetworks(ctx, client)
	if err != nil {
		return nil, fmt.Errorf("%s gives no Network, and the kubeadm-config ConfigMap cannot be read (setting Network does without it): %w", given.Source, err)
	}
	if len(networks) == 0 {
		if !subnet.Covers(flannelNetwork, podCIDRs[subnet.IPv4]) {
			return nil, fmt.Errorf("the cluster's pod network is unknown: no kubeadm-config ConfigMap gives a podSubnet, and this node's podCIDR is not in %s; "+
				"set Network (or IPv6Network) in %s to kube-controller-manager's --cluster-cidr", flannelNetwork, given.Source)
		}
		networks = subnet.Networks{flannelNetwork}
	}
	return given.Complete(networks)
}

// kubeadmNetworks returns the pod networks that kubeadm recorded, if any.
func kubeadmNetworks(ctx context.Context, client *kubeapi.Client) (subnet.Networks, error) {
	configMap, err := client.Get(ctx, kubeadmConfigPath)
	if kubeapi.StatusCode(err) == http.StatusNotFound {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var cluster struct {
		Networking struct{ PodSubnet subnet.Networks }
	}
	for key, value := range configMap.Map(configMapData) {
		if string(key) == "ClusterConfiguration" {
			err = yaml.Unmarshal(value, &cluster)
		}
	}
	return cluster.Networking.PodSubnet, err
}

// configs holds a configuration, and by family the part of it for a Node whose
// podCIDR in the other family is missing or unusable. Plans compare them by pointer.
type configs struct {
	whole *subnet.Config
	only  [2]*subnet.Config
}

func newConfigs(config *subnet.Config) configs {
	return configs{config, [2]*subnet.Config{config.Only(subnet.IPv4), config.Only(subnet.IPv6)}}
}

// errOutside marks a podCIDR that the known pod networks don't hold.
var errOutside = errors.New("outside the pod network")

// grant returns those of a Node's podCIDRs that fit, the configuration for their
// families, and what is wrong with the others.
func (c configs) grant(own subnet.Lease) (config *subnet.Config, granted [2]netip.Prefix, err error) {
	config = c.whole
	for _, family := range subnet.Families {
		switch cidr := own.Endpoints[family].Subnet; {
		case !config.Networks.Has(family):
		case !cidr.IsValid():
			err = cmp.Or(err, fmt.Errorf("the Node %s has no %s podCIDR, so its pods get no %[2]s address; add an %[2]s range to kube-controller-manager's --cluster-cidr and let the Node join again, or set Enable%[2]s to false in %s",
				own.Name, family, config.Source))
		case !config.Networks.Covers(cidr):
			err = fmt.Errorf("the podCIDR %s of the Node %s is %w %s; set %s in %s to kube-controller-manager's --cluster-cidr",
				cidr, own.Name, errOutside, config.Networks.Of(family), family.Key("Network"), config.Source)
		default:
			granted[family] = cidr
		}
	}
	for _, family := range subnet.Families {
		if err != nil && granted[family].IsValid() {
			config = c.only[family]
		}
	}
	return config, granted, err
}

// fits reports whether the networks give a Node a subnet, and none of its podCIDRs lies outside.
func (c configs) fits(own subnet.Lease) bool {
	if c.whole == nil {
		return false
	}
	_, granted, err := c.grant(own)
	return granted != [2]netip.Prefix{} && !errors.Is(err, errOutside)
}
