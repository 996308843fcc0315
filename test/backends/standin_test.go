package backends

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
	"twill/subnet"
)

// A flannelLease is what Flannel publishes, and all that it reads of a peer.
type flannelLease struct {
	PublicIP      netip.Addr
	PublicIPv6    *netip.Addr
	BackendType   string          `json:",omitempty"`
	BackendData   json.RawMessage `json:",omitempty"`
	BackendV6Data json.RawMessage `json:",omitempty"`
}

func (l *flannelLease) data(family lab.Family) *json.RawMessage {
	return [...]*json.RawMessage{&l.BackendData, &l.BackendV6Data}[family]
}

func (l *flannelLease) address(family lab.Family) netip.Addr {
	return *[...]*netip.Addr{&l.PublicIP, l.PublicIPv6}[family]
}

// leaseOf reads a node's lease from the store.
func leaseOf(t *testing.T, c *lab.Cluster, node *lab.Node) (lease flannelLease) {
	if c.Options.Etcd {
		found, err := c.Etcd.Client.Get(t.Context(), etcdKey(node, lab.IPv4), clientv3.WithPrefix())
		if err != nil || len(found.Kvs) != 1 || json.Unmarshal(found.Kvs[0].Value, &lease) != nil {
			t.Fatalf("the lease of %s is %v, error %v", node, found, err)
		}
		return lease
	}
	lease.PublicIP, _ = netip.ParseAddr(node.Annotation("public-ip"))
	if addr, err := netip.ParseAddr(node.Annotation("public-ipv6")); err == nil {
		lease.PublicIPv6 = &addr
	}
	lease.BackendType = node.Annotation("backend-type")
	lease.BackendData, lease.BackendV6Data = []byte(node.Annotation("backend-data")), []byte(node.Annotation("backend-v6-data"))
	return lease
}

// A standIn does to a node and its lease what Flannel v0.28 does, with none of
// twill's code. It serves where upstream's binaries are not at hand.
type standIn struct {
	t       *testing.T
	cluster *lab.Cluster
	node    *lab.Node
	backend string
	// stop takes away what Flannel takes with it.
	stop func()
	// tun and socket are the udp backend's.
	tun    *os.File
	socket *net.UDPConn
}

var (
	vxlanDevices = [2]string{"flannel.1", "flannel-v6.1"}
	wgDevices    = [2]string{"flannel-wg", "flannel-wg-v6"}
)

// addStandIn adds a node with a backend of this type, and its default options.
func addStandIn(t *testing.T, c *lab.Cluster, backend string, mtu int, options lab.NodeOptions) *standIn {
	options.Stopped = true
	s := &standIn{t: t, cluster: c, node: c.AddNode(options), backend: backend, stop: func() {}}
	s.node.Sysctl("net/ipv4/ip_forward", "1")
	s.node.Sysctl("net/ipv6/conf/all/forwarding", "1")
	env := subnet.Env{MTU: mtu, Masquerade: true}
	for i, family := range c.Options.Families {
		var own netip.Prefix
		if c.Options.Etcd {
			own = s.freeSubnet(family)
		} else {
			own = s.node.PodCIDRs[i]
		}
		env.Networks, env.Gateways[family] = append(env.Networks, c.Network(family)), subnet.Gateway(own)
	}
	s.node.WriteFile(lab.SubnetEnvPath, string(env.Marshal()))

	lease := flannelLease{PublicIP: s.node.IP(lab.IPv4)}
	if backend != "udp" && backend != "alloc" {
		lease.BackendType = backend
	}
	for _, family := range c.Options.Families {
		*lease.data(family) = []byte(s.makeDevice(family, mtu))
		if family == lab.IPv6 {
			lease.PublicIPv6 = new(s.node.IP(family))
		}
	}
	s.publish(lease)
	return s
}

// freeSubnet returns a subnet that no key in etcd names.
func (s *standIn) freeSubnet(family lab.Family) netip.Prefix {
	found, err := s.cluster.Etcd.Client.Get(s.t.Context(), lab.EtcdPrefix+"/subnets/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	s.check(err)
	for nth := 1; ; nth++ {
		if candidate := s.cluster.Subnet(family, nth); !strings.Contains(fmt.Sprint(found.Kvs), candidate.Addr().String()+"-") {
			return candidate
		}
	}
}

// makeDevice returns the data to publish.
func (s *standIn) makeDevice(family lab.Family, mtu int) string {
	node := s.node
	create := func(name, command string) {
		node.Sh("%s && ip addr add %s dev %s && ip link set %[3]s mtu %d up", command, subnet.Host(node.Subnet(family).Addr()), name, mtu)
	}
	switch s.backend {
	case "vxlan":
		name, mac := vxlanDevices[family], fmt.Sprintf("0a:f1:00:00:00:0%d", family)
		mtu = 1500 - 30 - family.HeaderLen()
		create(name, fmt.Sprintf("ip link add %s address %s type vxlan id 1 local %s dev eth0 dstport 8472 nolearning", name, mac, node.IP(family)))
		return `{"VNI":1,"VtepMAC":"` + mac + `"}`
	case "ipip":
		create("flannel.ipip", "ip link add flannel.ipip type ipip local "+node.IP(family).String())
	case "wireguard":
		name, key, port := wgDevices[family], wgtypes.Key{8, 1, 31: 64}, 51820+int(family)
		create(name, "ip link add "+name+" type wireguard")
		node.Sh("ip route add %s dev %s", s.cluster.Network(family), name)
		node.WriteFile("/run/flannel/wgkey", key.String())
		s.configure(family, wgtypes.Config{PrivateKey: &key, ListenPort: &port})
		s.stop = func() { node.Sh("ip link del flannel-wg; ip link del flannel-wg-v6") }
		return fmt.Sprintf(`{"PublicKey":"%s","Port":%d}`, key.PublicKey(), port)
	case "udp":
		node.Must(s.openTun)
		create("flannel0", "true")
		node.Sh("ip route add %s dev flannel0", s.cluster.Network(family))
		s.stop = func() { _, _ = s.tun.Close(), s.socket.Close() }
		s.t.Cleanup(s.stop)
	case "extension":
		return `"data"`
	}
	return ""
}

func (s *standIn) openTun() error {
	request, _ := unix.NewIfreq("flannel0")
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	attachErr := unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	s.tun = os.NewFile(uintptr(fd), "tun")
	s.socket, err = net.ListenUDP("udp4", &net.UDPAddr{Port: 8285})
	return errors.Join(attachErr, err)
}

func (s *standIn) configure(family lab.Family, config wgtypes.Config) {
	withWireGuard(s.node, func(client *wgctrl.Client) error { return client.ConfigureDevice(wgDevices[family], config) })
}

func (s *standIn) publish(lease flannelLease) {
	if s.cluster.Options.Etcd {
		name := s.node.Subnet(lab.IPv4).String()
		if lease.PublicIPv6 != nil {
			name += "&" + s.node.Subnet(lab.IPv6).String()
		}
		value, _ := json.Marshal(lease)
		day, err := s.cluster.Etcd.Client.Grant(s.t.Context(), 24*3600)
		if err == nil {
			_, err = s.cluster.Etcd.Client.Put(s.t.Context(), lab.EtcdPrefix+"/subnets/"+strings.ReplaceAll(name, "/", "-"), string(value), clientv3.WithLease(day.ID))
		}
		s.check(err)
		return
	}
	const prefix = "flannel.alpha.coreos.com/"
	annotations := map[string]string{prefix + "kube-subnet-manager": "true", prefix + "backend-type": lease.BackendType}
	for _, family := range s.cluster.Options.Families {
		annotations[prefix+[...]string{"public-ip", "public-ipv6"}[family]] = lease.address(family).String()
		annotations[prefix+[...]string{"backend-data", "backend-v6-data"}[family]] = cmp.Or(string(*lease.data(family)), "null")
	}
	text, _ := json.Marshal(annotations)
	s.node.Patch(`{"metadata": {"annotations": %s}}`, text)
}

// addPeer makes the way to a node from what Flannel would read of its lease.
func (s *standIn) addPeer(peer *lab.Node) {
	lease := leaseOf(s.t, s.cluster, peer)
	if lease.BackendType != s.backend {
		s.t.Fatalf("Flannel's %s backend would ignore a lease of type %q", s.backend, lease.BackendType)
	}
	for _, family := range s.cluster.Options.Families {
		var data struct {
			VNI                uint32
			VtepMAC, PublicKey string
			Port               uint16
		}
		if text := *lease.data(family); s.backend == "vxlan" || s.backend == "wireguard" {
			s.check(json.Unmarshal(text, &data))
		}
		pods, remote := peer.Subnet(family), lease.address(family)
		switch s.backend {
		case "vxlan":
			s.node.Sh(`ip neigh replace %[1]s lladdr %[2]s dev %[3]s nud permanent && bridge fdb replace %[2]s dev %[3]s dst %[4]s self permanent &&
				ip route replace %[5]s via %[1]s dev %[3]s onlink`, pods.Addr(), data.VtepMAC, vxlanDevices[family], remote, pods)
		case "host-gw", "extension":
			s.node.Sh("ip route replace %s via %s", pods, remote)
		case "ipip":
			s.node.Sh("ip route replace %s via %s dev flannel.ipip onlink", pods, remote)
		case "wireguard":
			key, err := wgtypes.ParseKey(data.PublicKey)
			s.check(err)
			secret, _ := wgtypes.ParseKey(presharedKey)
			s.configure(family, wgtypes.Config{Peers: []wgtypes.PeerConfig{{
				PublicKey: key, PresharedKey: &secret, AllowedIPs: []net.IPNet{*kernel.IPNet(pods)},
				Endpoint: net.UDPAddrFromAddrPort(netip.AddrPortFrom(remote, data.Port)),
			}}})
		case "udp":
			// Each datagram is one bare IP packet.
			go relay(s.tun.Read, func(packet []byte) (int, error) {
				return s.socket.WriteToUDPAddrPort(packet, netip.AddrPortFrom(remote, 8285))
			})
			go relay(s.socket.Read, s.tun.Write)
		}
	}
}

func (s *standIn) check(err error) {
	if err != nil {
		s.t.Fatal(err)
	}
}

func relay(read, write func([]byte) (int, error)) {
	for packet := make([]byte, 1<<16); ; {
		size, err := read(packet)
		if err != nil {
			return
		}
		_, _ = write(packet[:size])
	}
}
