package kube

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"twill/subnet"
)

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
