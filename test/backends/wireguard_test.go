package backends

import (
	"net"
	"strings"
	"testing"

	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/lab"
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

func wireGuardSubnets(node *lab.Node) string {
	var subnets []string
	for _, device := range wireGuardDevices(node) {
		for _, peer := range device.Peers {
			for _, allowed := range peer.AllowedIPs {
				subnets = append(subnets, allowed.String())
			}
		}
	}
	return strings.Join(subnets, " ")
}

// wireGuardModes checks the modes that have one device for both families.
func wireGuardModes(t *testing.T) {
	for mode, underlay := range map[string][]lab.Family{"ipv4": lab.IPv4Only, "ipv6": lab.DualStack, "auto": lab.IPv6Only} {
		t.Run(mode, func(t *testing.T) {
			r := row{mtu: 1420, backend: `{"Type": "wireguard", "Mode": "` + mode + `"}`}
			p := newPair(t, r, lab.Options{Backend: r.backend, Families: lab.DualStack, Underlay: underlay}, lab.NodeOptions{})
			p.carriesTraffic()
			devices := wireGuardDevices(p.near.Node)
			if len(devices) != 1 || (devices[0].Peers[0].Endpoint.IP.To4() != nil) != (mode == "ipv4") {
				t.Errorf("%d devices, and the peer is at %s", len(devices), devices[0].Peers[0].Endpoint)
			}
		})
	}
}

// wireGuardState checks what only this backend has: settings, a key, and secrecy.
func wireGuardState(t *testing.T) {
	p := newPair(t, row{}, lab.Options{Backend: wireGuard}, lab.NodeOptions{})
	node := p.near.Node
	// Any pod address on the underlay is a packet in the clear.
	node.Sh(`nft 'add table ip watch; add chain ip watch out { type filter hook postrouting priority 500; };
		add rule ip watch out oifname eth0 ip daddr %s counter'`, p.cluster.Network(lab.IPv4))
	lab.Mesh(t, p.near, p.far)

	original := wireGuardDevices(node)[0]
	peer, stranger := original.Peers[0].PublicKey, wgtypes.Key{8, 7}
	configure := func(config wgtypes.Config) {
		withWireGuard(node, func(client *wgctrl.Client) error { return client.ConfigureDevice(original.Name, config) })
	}
	for what, config := range map[string]wgtypes.Config{
		"the peer is removed":     {ReplacePeers: true},
		"the key and port change": {PrivateKey: &stranger, ListenPort: new(4000)},
		"its subnet is taken":     {Peers: []wgtypes.PeerConfig{{PublicKey: stranger, AllowedIPs: original.Peers[0].AllowedIPs}}},
		"its secret changes":      {Peers: []wgtypes.PeerConfig{{PublicKey: peer, PresharedKey: &stranger}}},
	} {
		p.heals(what, func() { configure(config) })
	}

	t.Log("a peer leaves while the agent is down")
	node.Agent.Stop()
	configure(wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: stranger, Endpoint: &net.UDPAddr{IP: p.cluster.Outside.IP(lab.IPv4).AsSlice(), Port: 1}}}})
	node.Agent.Start()
	if peers := wireGuardDevices(node)[0].Peers; len(peers) != 1 || peers[0].PublicKey != peer {
		t.Errorf("the device has %d peers, want only %s", len(peers), peer)
	}

	t.Log("another preshared key is refused")
	node.Agent.Stop()
	node.WriteFile(lab.NetConfPath, strings.Replace(p.cluster.NetConf(), presharedKey, stranger.String(), 1))
	node.Agent.Launch()
	node.Agent.WaitLog("Backend.PSK")
	lab.Reach(t, p.near, p.far)
	node.Agent.Stop()
	node.WriteFile(lab.NetConfPath, p.cluster.NetConf())

	t.Log("the device and /run are lost, as in a reboot")
	node.Sh("ip link del %s; rm -r /run/flannel/*", original.Name)
	if err := p.near.Ping(p.far.IP(lab.IPv4)); err == nil {
		t.Error("traffic passes with no device")
	}
	// With the peer's requests for a handshake dropped, only this node's greeting can make a session.
	node.Sh(`nft 'add chain ip watch in { type filter hook input priority -500; };
		add rule ip watch in udp dport %d @th,64,8 1 drop'`, original.ListenPort)
	node.Agent.Start()
	lab.Reach(t, p.far, p.near)
	if key := wireGuardDevices(node)[0].PublicKey; key != original.PublicKey {
		t.Errorf("the key was %s and is %s", original.PublicKey, key)
	}

	if rules := node.Run("nft", "list", "table", "ip", "watch"); !strings.Contains(rules, "packets 0 ") {
		t.Errorf("pod traffic left unencrypted:\n%s", rules)
	}
	for _, secret := range []string{presharedKey, original.PrivateKey.String(), stranger.String()} {
		if strings.Contains(node.Agent.FullLog(), secret) {
			t.Error("the log holds a secret")
		}
	}
}
