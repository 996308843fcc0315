package wireguard

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

// kind is the kernel.Kind of a WireGuard device. All its settings can change in place.
type kind struct{}

func (kind) Template(attrs netlink.LinkAttrs) netlink.Link {
	return &netlink.Wireguard{LinkAttrs: attrs}
}

func (kind) Mismatch(existing netlink.Link) string {
	if existing.Type() != "wireguard" {
		return "of type " + existing.Type()
	}
	return ""
}

// peersPerTick spaces the audits, which read every peer, so that an idle node
// does as little work in a large cluster as in a small one.
const peersPerTick = 100

// A device keeps the settings and the peers of one WireGuard device.
type device struct {
	name         string
	port         int
	key          *nodeKey
	presharedKey wgtypes.Key
	keepalive    time.Duration
	journal      *journal.Journal

	peers map[wgtypes.Key]*peer
	// changed holds the peers that were edited since the last sync, as they were before.
	changed map[wgtypes.Key]peer
	// unverified holds the peers that wait for a handshake, to move to this device.
	unverified map[wgtypes.Key]bool
	// settled is the generation in which the kernel last had all of this. While
	// it lasts, a difference counts as a repair.
	settled generation
	// keyPublished says that the peers have had time to learn this node's key.
	keyPublished bool
	// ticks counts the heartbeats since the last audit that left nothing wrong.
	ticks int
}

// A generation is one device in the kernel, before or after the first list of peers.
type generation struct {
	known  bool
	index  int
	listed bool
}

// A peer is an entry of the device's table.
type peer struct {
	name     string
	endpoint netip.AddrPort
	subnets  [2]netip.Prefix
	// The rest is from the last audit.
	lastHandshake time.Time
	roamedTo      netip.AddrPort
	received      int64
}

func (d *device) clearPeers() {
	d.peers, d.changed, d.settled = map[wgtypes.Key]*peer{}, map[wgtypes.Key]peer{}, generation{}
}

// edit returns a peer's entry, and notes what the kernel has for it.
func (d *device) edit(key wgtypes.Key) *peer {
	if d.peers[key] == nil {
		d.peers[key] = &peer{}
	}
	if _, noted := d.changed[key]; !noted {
		d.changed[key] = *d.peers[key]
	}
	return d.peers[key]
}

func (d *device) allow(key wgtypes.Key, name string, endpoint netip.AddrPort, podSubnet netip.Prefix) {
	p := d.edit(key)
	p.name, p.endpoint, p.subnets[subnet.FamilyOf(podSubnet.Addr())] = name, endpoint, podSubnet
}

func (d *device) disallow(key wgtypes.Key, family subnet.Family) {
	d.edit(key).subnets[family] = netip.Prefix{}
}

// sync writes the changed peers, and audits the whole device when it is due.
func (d *device) sync(pass *model.Pass) error {
	link, _ := pass.Host.Interface(d.name)
	now := generation{known: true, index: link.Index, listed: pass.Listed}
	if pass.Tick {
		d.ticks++
	}
	var err error
	if changes := d.takeChanges(); d.settled == now {
		err = d.configure(changes)
	}
	if err == nil && d.settled == now && pass.Tick && len(d.unverified) > 0 {
		err = d.forceHandshakes(slices.Collect(maps.Keys(d.unverified)))
		clear(d.unverified)
	}
	if err == nil && (d.settled != now || d.ticks > len(d.peers)/peersPerTick) {
		err = d.audit(pass.Listed, d.settled == now)
	}
	switch {
	case err == nil:
		d.settled, d.keyPublished = now, d.keyPublished || pass.Listed && pass.Tick
	case !errors.Is(err, journal.ErrBackingOff):
		d.settled = generation{}
		err = fmt.Errorf("setting up %s to listen on UDP port %d: %w; see that the kernel has WireGuard and that the port is free", d.name, d.port, err)
	}
	return err
}

// takeChanges leaves out the peers that came back as they were.
func (d *device) takeChanges() (config wgtypes.Config) {
	for key, before := range d.changed {
		p := d.peers[key]
		if p.subnets == [2]netip.Prefix{} {
			delete(d.peers, key)
		}
		if p.subnets != before.subnets || p.endpoint != before.endpoint {
			config.Peers = append(config.Peers, d.peerConfig(key, p.subnets != before.subnets))
		}
	}
	clear(d.changed)
	return config
}

// peerConfig says what the kernel should hold under a key, which may be nothing. The
// kernel drops the peer's packets while it replaces allowed IPs, so ask only if they differ.
func (d *device) peerConfig(key wgtypes.Key, replaceAllowedIPs bool) wgtypes.PeerConfig {
	p := d.peers[key]
	if p == nil {
		return wgtypes.PeerConfig{PublicKey: key, Remove: true}
	}
	config := wgtypes.PeerConfig{
		PublicKey: key, PresharedKey: &d.presharedKey, PersistentKeepaliveInterval: &d.keepalive,
		Endpoint: net.UDPAddrFromAddrPort(p.endpoint), ReplaceAllowedIPs: replaceAllowedIPs,
	}
	for _, podSubnet := range p.subnets {
		if podSubnet.IsValid() {
			config.AllowedIPs = append(config.AllowedIPs, *kernel.IPNet(podSubnet))
		}
	}
	return config
}

func (d *device) configure(config wgtypes.Config) error {
	if config.PrivateKey == nil && len(config.Peers) == 0 {
		return nil
	}
	client, err := wgctrl.New()
	if err != nil {
		return err
	}
	defer client.Close()
	return client.ConfigureDevice(d.name, config)
}

func readDevice(name string) (*wgtypes.Device, error) {
	client, err := wgctrl.New()
	if err != nil {
		return nil, err
	}
	defer client.Close()
	return client.Device(name)
}
