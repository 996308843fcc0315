package backends

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
)

func withWireGuard(node *lab.Node, use func(*wgctrl.Client) error) {
	node.Must(func() error {
		client, err := wgctrl.New()
		if err != nil {
			return err
		}
		defer client.Close()
		return use(client)
	})
}

// wireGuardDevices returns a node's devices, which may be none.
func wireGuardDevices(node *lab.Node) (devices []*wgtypes.Device) {
	withWireGuard(node, func(client *wgctrl.Client) (err error) {
		devices, err = client.Devices()
		return err
	})
	return devices
}

// wireGuardDevice returns the device that carries IPv4.
func wireGuardDevice(node *lab.Node) (device *wgtypes.Device) {
	withWireGuard(node, func(client *wgctrl.Client) (err error) {
		device, err = client.Device("flannel-wg")
		return err
	})
	return device
}

// wireGuardSubnets returns the first address of each subnet that a node's devices allow.
func wireGuardSubnets(node *lab.Node) (subnets []net.IP) {
	for _, device := range wireGuardDevices(node) {
		for _, peer := range device.Peers {
			for _, allowed := range peer.AllowedIPs {
				subnets = append(subnets, allowed.IP)
			}
		}
	}
	return subnets
}

func (p *pair) hasOneWireGuardDevice(outer lab.Family) {
	devices := wireGuardDevices(p.near.Node)
	if endpoint := devices[0].Peers[0].Endpoint; len(devices) != 1 || kernel.Addr(endpoint.IP) != p.far.Node.IP(outer) {
		p.Errorf("%d devices, and the peer is at %s", len(devices), endpoint)
	}
}

// wireGuardModes checks the modes that have no row in the table.
func wireGuardModes(t *testing.T) {
	for mode, underlay := range map[string][]lab.Family{"ipv6": lab.DualStack, "auto": lab.IPv6Only} {
		t.Run(mode, func(t *testing.T) {
			p := newPair(t, row{mtu: 1420}, lab.Options{Backend: wireGuardIn(mode), Families: lab.DualStack, Underlay: underlay}, lab.NodeOptions{})
			p.carriesTraffic()
			p.hasOneWireGuardDevice(lab.IPv6)
		})
	}
}

// reportsHandshakes checks the metrics and doctor, with a session and with a peer that has never answered.
func (p *pair) reportsHandshakes() {
	p.Log("handshakes")
	node := p.near.Node
	silent := p.cluster.AddNode(lab.NodeOptions{Name: "silent", Stopped: true})
	data := fmt.Appendf(nil, `{"PublicKey":"%s"}`, wgtypes.Key{9})
	(&standIn{t: p.T, cluster: p.cluster, node: silent}).publish(flannelLease{silent.IP(lab.IPv4), new(silent.IP(lab.IPv6)), "wireguard", data, data})
	const metric = `twill_wireguard_last_handshake_timestamp_seconds{device="flannel-wg",peer="%s"} `
	lab.Eventually(p, func() error {
		page, err := node.Get(lab.HealthURL + "/metrics")
		if !regexp.MustCompile(regexp.QuoteMeta(fmt.Sprintf(metric, p.far.Node))+"[1-9]").MatchString(page) || !strings.Contains(page, fmt.Sprintf(metric, silent)+"0\n") {
			return fmt.Errorf("the metrics lack a handshake with one peer, and none with the other: %w", err)
		}
		return nil
	})
	if report, _ := node.Twill("doctor"); !strings.Contains(report, "no handshake with silent") || strings.Contains(report, "no handshake with "+p.far.Node.Name) {
		p.Errorf("doctor should name only the silent peer:\n%s", report)
	}
	silent.Unregister()
	lab.Eventually(p, func() error {
		if peers := wireGuardDevice(node).Peers; len(peers) != 1 {
			return fmt.Errorf("the device still has %d peers", len(peers))
		}
		return nil
	})
}

// keepsWireGuardsState checks what only this backend has: settings, a key, and secrecy.
func (p *pair) keepsWireGuardsState() {
	node := p.near.Node
	p.repairs("a route of another backend leads around the tunnel", "route", "changed to", func() {
		around := &netlink.Route{Dst: kernel.IPNet(p.far.Node.Subnet(lab.IPv4)), Gw: p.cluster.Underlay.Gateway(lab.IPv4).AsSlice()}
		p.check(node.Netlink().RouteReplace(around))
	})
	// Any pod address on the underlay is a packet in the clear.
	node.Run("nft", fmt.Sprintf(`add table inet watch; add chain inet watch out { type filter hook postrouting priority 500; };
		add counter inet watch clear;
		add rule inet watch out oifname eth0 ip daddr %s counter name clear;
		add rule inet watch out oifname eth0 ip6 daddr %s counter name clear`, p.cluster.Network(lab.IPv4), p.cluster.Network(lab.IPv6)))

	p.reportsHandshakes()
	original := wireGuardDevice(node)
	peer, stranger := original.Peers[0].PublicKey, wgtypes.Key{8, 7}
	configure := func(config wgtypes.Config) {
		withWireGuard(node, func(client *wgctrl.Client) error { return client.ConfigureDevice(original.Name, config) })
	}
	for _, damage := range []struct {
		what, fault string
		config      wgtypes.Config
	}{
		{"the peer is removed", "missing", wgtypes.Config{ReplacePeers: true}},
		{"the key and port change", "wrong key or port", wgtypes.Config{PrivateKey: &stranger, ListenPort: new(4000)}},
		{"its subnet is taken", "wrong allowed IPs", wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: stranger, AllowedIPs: original.Peers[0].AllowedIPs}}}},
		{"its secret changes", "wrong preshared key", wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: peer, PresharedKey: &stranger}}}},
	} {
		p.repairs(damage.what, "wireguard", damage.fault, func() { configure(damage.config) })
	}

	p.Log("a peer leaves while the agent is down")
	node.Agent.Stop()
	configure(wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: stranger, Endpoint: &net.UDPAddr{IP: p.cluster.Outside.IP(lab.IPv4).AsSlice(), Port: 1}}}})
	node.Agent.Start()
	if peers := wireGuardDevice(node).Peers; len(peers) != 1 || peers[0].PublicKey != peer {
		p.Errorf("the device has %d peers, want only %s", len(peers), peer)
	}

	p.Log("the device and /run are lost, as in a reboot")
	node.Agent.Stop()
	for _, device := range wireGuardDevices(node) {
		p.check(node.Netlink().LinkDel(p.link(node, device.Name)))
	}
	node.Sh("rm -r /run/flannel/*")
	for _, family := range p.cluster.Options.Families {
		if _, err := node.Netlink().RouteGet(p.far.IP(family).AsSlice()); !errors.Is(err, unix.EHOSTUNREACH) {
			p.Errorf("with no device, the way to %s is not closed: %v", p.far.IP(family), err)
		}
	}
	// With the peer's requests for a handshake dropped, only this node's own handshake can make a session.
	node.Run("nft", fmt.Sprintf(`add chain inet watch in { type filter hook input priority -500; };
		add rule inet watch in udp dport %d @th,64,8 1 drop`, original.ListenPort))
	node.Agent.Start()
	lab.Reach(p, p.far, p.near)
	if key := wireGuardDevice(node).PublicKey; key != original.PublicKey {
		p.Errorf("the key was %s and is %s", original.PublicKey, key)
	}

	if rules := node.Run("nft", "list counter inet watch clear"); !strings.Contains(rules, "packets 0 ") {
		p.Errorf("pod traffic left unencrypted:\n%s", rules)
	}
	node.Run("nft", "delete table inet watch")
	for _, secret := range []string{presharedKey, original.PrivateKey.String(), stranger.String()} {
		if strings.Contains(node.Agent.FullLog(), secret) {
			p.Error("the log holds a secret")
		}
	}
}

// watchClear counts, on a node's underlay, what it sends to another in clear:
// VXLAN, or pods' packets as they are.
func watchClear(from, to *lab.Node) (count func() string) {
	rules := "add table netdev watch; add chain netdev watch out { type filter hook egress device eth0 priority 0; }; add counter netdev watch clear;"
	for family, header := range map[lab.Family]string{lab.IPv4: "ip", lab.IPv6: "ip6"} {
		if pods := to.Subnet(family); pods.IsValid() {
			rules += fmt.Sprintf(`add rule netdev watch out %[1]s daddr %[2]s udp dport 8472 counter name clear;
				add rule netdev watch out %[1]s daddr %[3]s counter name clear;`, header, to.IP(family), pods)
		}
	}
	from.Run("nft", rules)
	return func() string {
		_, after, _ := strings.Cut(from.Run("nft", "list counter netdev watch clear"), "packets ")
		return strings.Fields(after)[0]
	}
}
