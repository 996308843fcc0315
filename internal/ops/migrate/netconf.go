package migrate

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"twill/internal/kubeapi"
	"twill/subnet"
	"twill/subnet/kube"
)

// freshConfig sets the survey's configuration, and returns the ConfigMap to write for it, if any.
func (in *clusterInstall) freshConfig(ctx context.Context, s *survey, k3s *k3sFlannel) ([]tree, error) {
	object := in.configMap(configMapName)
	found, err := get[tree](ctx, in.api, pathOf(object))
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	}
	keys := tree{"Backend": tree{"Type": "vxlan"}}
	kept := found.at("data").text(netConfKey)
	switch {
	case in.options.NetConf != "":
		s.config, err = subnet.LoadConfig(in.options.NetConf)
	case kept != "":
		s.note("%s is already there, and is kept", describe(object))
		s.config, err = subnet.ParseConfig(netConfKey+" in the ConfigMap "+configMapName, []byte(kept))
	default:
		if k3s != nil {
			keys = k3s.netConf(s)
		}
		s.config, err = subnet.ParseConfig(netConfKey, keys.bytes())
	}
	if err != nil {
		return nil, err
	}
	if k3s != nil {
		k3s.check(s)
	}
	if len(s.config.Networks) == 0 {
		if err := in.completeConfig(ctx, s); err != nil || s.config == nil {
			return nil, err
		}
	}
	for _, n := range in.nodes {
		for family, cidr := range n.podCIDRs() {
			if networks := s.config.Networks.Of(subnet.Family(family)); cidr.IsValid() && len(networks) > 0 && !networks.Covers(cidr) {
				s.refuse("the podCIDR %s of %s is outside the pod network %s; give the right one in a file, with --net-conf", cidr, n.Metadata.Name, networks)
				return nil, nil
			}
		}
	}
	object["data"] = tree{netConfKey: s.config.Text}
	if in.distribution.CNIConf != "" {
		object.at("data")[cniConfKey] = cmp.Or(found.at("data").text(cniConfKey), in.distribution.CNIConf)
	}
	return []tree{object}, nil
}

// completeConfig writes the cluster's pod networks into the configuration, so
// that agents don't have to find them. It leaves none if it cannot.
func (in *clusterInstall) completeConfig(ctx context.Context, s *survey) error {
	client, err := kubeapi.New(in.Server)
	if err != nil {
		return err
	}
	networks, err := kube.FindNetworks(ctx, client, in.nodes[0].podCIDRs())
	if errors.Is(err, kube.ErrNoNetworks) && in.distribution.PodNetwork != "" {
		networks, err = subnet.ParseNetworks(in.distribution.PodNetwork)
	}
	if errors.Is(err, kube.ErrNoNetworks) {
		s.config = nil
		s.refuse(`%v; give it in a file, such as {"Network": "10.0.0.0/16"}, with --net-conf`, err)
		return nil
	} else if err != nil {
		return err
	}
	s.config, err = withNetworks(s.config, networks)
	return err
}

// withNetworks completes a configuration, and its text.
func withNetworks(partial *subnet.Config, networks subnet.Networks) (*subnet.Config, error) {
	config, err := partial.Complete(networks)
	if err != nil {
		return nil, err
	}
	var keys tree
	_ = json.Unmarshal([]byte(config.Text), &keys) // It has been parsed.
	set := func(key string, value any) {
		for given := range keys {
			if strings.EqualFold(given, key) {
				delete(keys, given)
			}
		}
		keys[key] = value
	}
	for _, family := range subnet.Families {
		if set("Enable"+family.String(), config.Networks.Has(family)); config.Networks.Has(family) {
			set(family.Key("Network"), config.Networks.Of(family).String())
		}
	}
	text, err := json.MarshalIndent(keys, "", "  ")
	config.Text = string(text) + "\n"
	return config, err
}

// refuseOtherNetConf lets --net-conf pass over a DaemonSet only if an earlier run installed that file.
func (in *clusterInstall) refuseOtherNetConf(ctx context.Context) error {
	if in.options.NetConf == "" {
		return nil
	}
	given, err := subnet.LoadConfig(in.options.NetConf)
	if err != nil {
		return err
	}
	s, err := in.survey(ctx, in.template())
	if err != nil {
		return err
	}
	if len(given.Networks) == 0 {
		given, err = withNetworks(given, s.config.Networks)
	}
	if err != nil || given.Text != s.config.Text {
		return fmt.Errorf("--net-conf: %s has another configuration, which is kept; to change it, edit %s", describe(in.daemonSet), s.config.Source)
	}
	return nil
}
