package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"twill/internal/kubeapi"
	"twill/subnet"
)

// Protobuf field numbers of a Pod.
const podSpecContainers, containerCommand, containerArgs = 2, 3, 4

const systemPath = "/api/v1/namespaces/kube-system"

// flannelNetwork is what Flannel's manifest assumes.
var flannelNetwork = netip.MustParsePrefix("10.244.0.0/16")

// ErrNoNetworks says that the cluster does not state its pod networks.
var ErrNoNetworks = errors.New("the cluster's pod network is unknown")

// A source is a place where a cluster may state its pod networks.
type source struct {
	name string
	read func(context.Context, *kubeapi.Client) (subnet.Networks, error)
}

var sources = []source{
	{"the kubeadm-config ConfigMap", kubeadmNetworks},
	{"the arguments of the k3s or RKE2 servers", rancherNetworks},
	{"the arguments of kube-controller-manager", controllerManagerNetworks},
	{"the kube-proxy ConfigMap", kubeProxyNetworks},
}

// FindNetworks returns the pod networks that the cluster states. Where it has
// several answers, the first that holds a node's podCIDRs counts.
func FindNetworks(ctx context.Context, client *kubeapi.Client, podCIDRs [2]netip.Prefix) (subnet.Networks, error) {
	var first subnet.Networks
	for i, s := range sources {
		networks, err := s.read(ctx, client)
		// Older RBAC rules allow only the first source.
		if code := kubeapi.StatusCode(err); code == http.StatusNotFound || code == http.StatusForbidden && i > 0 {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("read the pod network from %s: %w", s.name, err)
		}
		outside := func(cidr netip.Prefix) bool { return cidr.IsValid() && !networks.Covers(cidr) }
		if !slices.ContainsFunc(podCIDRs[:], outside) && len(networks) > 0 {
			return networks, nil
		} else if len(first) == 0 {
			first = networks
		}
	}
	switch {
	case len(first) > 0:
		return first, nil
	case subnet.Covers(flannelNetwork, podCIDRs[subnet.IPv4]):
		return subnet.Networks{flannelNetwork}, nil
	}
	return nil, fmt.Errorf("%w: the cluster states none, and the podCIDR is not in %s", ErrNoNetworks, flannelNetwork)
}

// discoverConfig completes a configuration that leaves the pod networks to the
// cluster. podCIDRs are this node's.
func discoverConfig(ctx context.Context, client *kubeapi.Client, given *subnet.Config, podCIDRs [2]netip.Prefix) (*subnet.Config, error) {
	networks, err := FindNetworks(ctx, client, podCIDRs)
	if err != nil {
		return nil, fmt.Errorf("%w; set Network (or IPv6Network) in %s to kube-controller-manager's --cluster-cidr", err, given.Source)
	}
	return given.Complete(networks)
}

func readConfigMap[T any](ctx context.Context, client *kubeapi.Client, name, key string) (content T, err error) {
	configMap, err := client.Get(ctx, systemPath+"/configmaps/"+name)
	for found, value := range configMap.Map(configMapData) {
		if string(found) == key {
			err = yaml.Unmarshal(value, &content)
		}
	}
	return content, err
}

func kubeadmNetworks(ctx context.Context, client *kubeapi.Client) (subnet.Networks, error) {
	cluster, err := readConfigMap[struct {
		Networking struct{ PodSubnet subnet.Networks }
	}](ctx, client, "kubeadm-config", "ClusterConfiguration")
	return cluster.Networking.PodSubnet, err
}

func kubeProxyNetworks(ctx context.Context, client *kubeapi.Client) (subnet.Networks, error) {
	proxy, err := readConfigMap[struct{ ClusterCIDR subnet.Networks }](ctx, client, "kube-proxy", "config.conf")
	return proxy.ClusterCIDR, err
}

func rancherNetworks(ctx context.Context, client *kubeapi.Client) (subnet.Networks, error) {
	const defaultNetwork = "10.42.0.0/16"
	var stated string
	servers := kubeapi.Collection{Path: "/api/v1/nodes", LabelSelector: "node-role.kubernetes.io/control-plane"}
	err := client.List(ctx, servers, func(node kubeapi.Object) {
		for key, value := range node.Annotations() {
			if args := NodeArgs(string(key), string(value)); args != nil {
				stated = cmp.Or(args.Value("cluster-cidr"), stated, defaultNetwork)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return subnet.ParseNetworks(stated)
}

func controllerManagerNetworks(ctx context.Context, client *kubeapi.Client) (subnet.Networks, error) {
	var args Args
	pods := kubeapi.Collection{Path: systemPath + "/pods", LabelSelector: "tier=control-plane"}
	err := client.List(ctx, pods, func(pod kubeapi.Object) {
		if !strings.HasPrefix(pod.Name(), "kube-controller-manager") {
			return
		}
		for field, word := range pod.Spec().Get(podSpecContainers).Fields() {
			if field == containerCommand || field == containerArgs {
				args = append(args, string(word))
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return subnet.ParseNetworks(args.Value("cluster-cidr"))
}

// Args is another program's command line.
type Args []string

// NodeArgs reads the annotation in which k3s and RKE2 record a node's command
// line and configuration file. For any other annotation it returns nil.
func NodeArgs(key, value string) (args Args) {
	if key == "k3s.io/node-args" || key == "rke2.io/node-args" {
		_ = json.Unmarshal([]byte(value), &args) // A garbled one states nothing.
	}
	return args
}

// Value returns a flag's values, with commas between. A flag with none is "true".
func (a Args) Value(flag string) string {
	var values []string
	for i, arg := range a {
		name, value, given := strings.Cut(arg, "=")
		switch {
		case name != "--"+flag:
		case given:
			values = append(values, value)
		case i+1 < len(a) && !strings.HasPrefix(a[i+1], "-"):
			values = append(values, a[i+1])
		default:
			values = append(values, "true")
		}
	}
	return strings.Join(values, ",")
}
