package lab

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/netip"
	"strings"
	"sync/atomic"

	"k8s.io/client-go/kubernetes"

	"twill/internal/lab/sandbox"
	"twill/subnet"
)

// Options describes a cluster. The zero value is IPv4 and VXLAN on Kubernetes.
type Options struct {
	// Families are those of the pods.
	Families []Family
	// Underlay holds the families of the nodes, if they differ.
	Underlay []Family
	// MTU is the underlay's, if it is not 1500.
	MTU int
	// Networks replaces 10.244.0.0/16 or fd00:244::/48. Nodes get a /24 or a /64.
	Networks []netip.Prefix
	// Backend is a type, such as "host-gw", or the whole JSON object.
	Backend string
	// NetConf is a JSON object whose keys replace the lab's. A null removes one.
	NetConf string
	// Flags follow the manifest's, for every twill agent.
	Flags []string
	// Flannel makes every node a Flannel node.
	Flannel bool
	// KubeProxy is "iptables" or "nftables", to run it on every node.
	KubeProxy string
	// Etcd makes a cluster with no Kubernetes, whose agents use etcd.
	Etcd bool
	// APIServerFlags gives the cluster an API server of its own, on Outside.
	// That costs seconds; other clusters borrow one that is already running.
	APIServerFlags []string
}

// A Cluster is independent of every other, so tests may run in parallel.
type Cluster struct {
	// Options has its defaults filled in.
	Options Options
	// Outside is the nodes' default gateway. It has no route to any pod.
	Outside *Host
	// Underlay is where nodes go, unless they are told otherwise.
	Underlay *Segment
	// Etcd is the store itself, or what the API server stands on.
	Etcd *Etcd
	// API and Kube, an administrator's client, are nil with Options.Etcd.
	API  *API
	Kube *kubernetes.Clientset

	t                                           T
	lastSegment, lastNode, lastPod, lastService atomic.Int32
}

// New makes a cluster with no nodes.
func New(t T, options ...Options) *Cluster {
	t.Helper()
	c := &Cluster{t: t, Options: optional(options)}
	if c.Options.Families == nil {
		c.Options.Families = IPv4Only
	}
	if c.Options.Underlay == nil {
		c.Options.Underlay = c.Options.Families
	}
	c.Options.MTU = cmp.Or(c.Options.MTU, 1500)

	c.Outside = NewHost(t, "outside", sandbox.NewHost(t))
	c.Outside.Sysctl("net/ipv4/ip_forward", "1")
	c.Outside.Sysctl("net/ipv6/conf/all/forwarding", "1")
	c.Underlay = c.AddSegment()
	c.Outside.IPs = []netip.Addr{c.Underlay.Gateway(IPv4), c.Underlay.Gateway(IPv6)}

	if c.Options.Etcd {
		c.Etcd = startEtcd(t, c.Outside.Namespace)
		c.Etcd.put(EtcdPrefix+"/config", c.NetConf())
	} else {
		c.API = newAPI(c)
		c.Etcd, c.Kube = c.API.plane.etcd, c.API.plane.kube
	}
	return c
}

// controlAddr is where nodes find a port of the control plane.
func (c *Cluster) controlAddr(port uint16) string {
	return netip.AddrPortFrom(c.Outside.IP(c.Options.Underlay[0]), port).String()
}

// Network returns the pod network of a family.
func (c *Cluster) Network(family Family) netip.Prefix {
	if given := subnet.Networks(c.Options.Networks).Of(family); len(given) > 0 {
		return given[0]
	}
	return netip.MustParsePrefix([...]string{"10.244.0.0/16", "fd00:244::/48"}[family])
}

// Subnet returns the podCIDR that the lab gives its nth node, counting from 1.
func (c *Cluster) Subnet(family Family, nth int) netip.Prefix {
	bits := [...]int{24, 64}[family]
	bytes := c.Network(family).Addr().AsSlice()
	for i := bits/8 - 1; nth > 0; i-- {
		nth += int(bytes[i])
		bytes[i], nth = byte(nth), nth>>8
	}
	addr, _ := netip.AddrFromSlice(bytes)
	return netip.PrefixFrom(addr, bits)
}

// NetConf returns the cluster's net-conf.json.
func (c *Cluster) NetConf() string {
	c.t.Helper()
	quoted := func(text string) json.RawMessage { return json.RawMessage(`"` + text + `"`) }
	backend := cmp.Or(c.Options.Backend, "vxlan")
	if !strings.HasPrefix(backend, "{") {
		backend = `{"Type": "` + backend + `"}`
	}
	keys := map[string]json.RawMessage{"Backend": json.RawMessage(backend), "EnableIPv4": json.RawMessage("false")}
	for _, family := range c.Options.Families {
		keys["Enable"+family.String()] = json.RawMessage("true")
		keys[family.Key("Network")] = quoted(c.Network(family).String())
	}
	must(c.t, json.Unmarshal([]byte(cmp.Or(c.Options.NetConf, "{}")), &keys))
	maps.DeleteFunc(keys, func(_ string, value json.RawMessage) bool { return value == nil || string(value) == "null" })
	text, err := json.MarshalIndent(keys, "", "  ")
	must(c.t, err)
	return string(text)
}
