// Package wireguard encrypts pod traffic with the kernel's WireGuard, in
// Flannel's layout: each pod network is routed into a device, whose table of
// peers picks the node. The package keeps that table, and the node's key.
package wireguard

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// overhead counts an IPv6 header, UDP's and WireGuard's. It applies over IPv4
// too: Flannel's nodes use it, and a peer may roam from one family to the other.
const overhead = 40 + 8 + 32

var (
	deviceNames  = [2]string{"flannel-wg", "flannel-wg-v6"}
	portKeys     = [2]string{"ListenPort", "ListenPortV6"}
	defaultPorts = [2]int{51820, 51821}
)

// A mode says which family the outer packets have.
type mode string

const (
	// modeSeparate has a device for each family, and the others one for both.
	modeSeparate mode = "separate"
	modeAuto     mode = "auto"
	modeIPv4     mode = "ipv4"
	modeIPv6     mode = "ipv6"
)

type wireGuard struct {
	subsystem.Base
	mode  mode
	mtu   int
	ports [2]int
	key   nodeKey
	// presharedKey is zero where there is none, as in the kernel.
	presharedKey wgtypes.Key
	// devices is indexed by the pods' family. Both may be the same device.
	devices [2]*device
	// planned says that what PlanNode finds is no longer an earlier agent's.
	planned bool
}

// New reads the backend's options.
func New(options *subnet.Keys) backend.Backend {
	w := &wireGuard{
		mode:         readMode(options),
		mtu:          options.Int("MTU", 0, subnet.IPv4.MinMTU(), math.MaxUint16),
		presharedKey: readPresharedKey(options),
	}
	for _, family := range subnet.Families {
		w.ports[family] = options.Int(portKeys[family], defaultPorts[family], 1, math.MaxUint16)
	}
	w.makeDevices(deviceNames, time.Duration(options.Int("PersistentKeepaliveInterval", 0, 0, math.MaxUint16))*time.Second)
	return w
}

func (w *wireGuard) makeDevices(names [2]string, keepalive time.Duration) {
	for _, family := range subnet.Families {
		w.devices[family] = &device{
			name: names[family], port: w.ports[family], key: &w.key, presharedKey: w.presharedKey, keepalive: keepalive,
			unverified: map[wgtypes.Key]bool{},
		}
	}
	if w.mode != modeSeparate {
		w.devices[subnet.IPv6] = w.devices[subnet.IPv4]
	}
}

func readMode(options *subnet.Keys) mode {
	text := string(modeSeparate)
	subnet.Get(options, "Mode", &text)
	given := mode(strings.ToLower(strings.TrimSpace(text)))
	if !slices.Contains([]mode{modeSeparate, modeAuto, modeIPv4, modeIPv6}, given) {
		options.Fail("Mode", "there is no mode %.40q; use separate, auto, ipv4 or ipv6", text)
	}
	return given
}

func readPresharedKey(options *subnet.Keys) wgtypes.Key {
	var text string
	if subnet.Get(options, "PSK", &text); text == "" {
		return wgtypes.Key{}
	}
	key, err := parseKey(text)
	if err != nil {
		options.Fail("PSK", "%v; make one with `wg genpsk`", err)
	}
	return key
}

// outerFamilies returns the families in which one family of pod traffic may travel.
func (w *wireGuard) outerFamilies(node model.Node, inner subnet.Family) []subnet.Family {
	switch w.mode {
	case modeSeparate:
		return []subnet.Family{inner}
	case modeIPv4:
		return []subnet.Family{subnet.IPv4}
	case modeIPv6:
		return []subnet.Family{subnet.IPv6}
	default:
		return slices.DeleteFunc(slices.Clone(subnet.Families[:]), func(f subnet.Family) bool { return !node.Underlay[f].Valid() })
	}
}

func (w *wireGuard) PlanNode(node model.Node, found backend.Found) (model.NodePlan, error) {
	plan := model.NodePlan{MTU: math.MaxInt}
	if err := w.key.load(); err != nil {
		return plan, err
	}
	if !w.planned {
		w.keepPublishedKey(node, found.Lease)
	}
	for _, family := range node.Families() {
		device := w.devices[family]
		for _, outer := range w.outerFamilies(node, family) {
			if !node.Underlay[outer].Valid() {
				return plan, fmt.Errorf("Backend.Mode %s needs an %s address, and the node has none; add one, name its interface with --iface, or use mode auto", w.mode, outer)
			}
			mtu, err := node.MTU(outer, w.mtu, overhead)
			if err != nil {
				return plan, err
			}
			plan.MTU = min(plan.MTU, mtu)
			tunnel := model.Tunnel{Family: outer, Device: device.name, Protocol: unix.IPPROTO_UDP, Port: uint16(device.port), Authenticated: true}
			if !slices.Contains(plan.Tunnels, tunnel) {
				plan.Tunnels = append(plan.Tunnels, tunnel)
			}
		}
		plan.Data[family] = leaseData{key: w.key.public, port: uint16(device.port)}.marshal()
		plan.Routes = append(plan.Routes, backend.RoutesInto(device.name, node.Networks.Of(family), 0)...)
	}
	for _, family := range w.deviceFamilies(node) {
		if data, err := w.published(found.Lease, family); err == nil && data.key == w.key.public && !w.planned {
			w.devices[family].keyPublished = true
		}
		addresses := node.TunnelAddresses()
		if w.mode == modeSeparate {
			addresses = []netip.Prefix{node.TunnelAddress(family)}
		}
		plan.Devices = append(plan.Devices, kernel.Device{Name: w.devices[family].name, MTU: plan.MTU, Addresses: addresses, Kind: kind{}})
	}
	if len(plan.Devices) > 1 && w.ports[subnet.IPv4] == w.ports[subnet.IPv6] {
		return plan, errors.New("Backend.ListenPortV6 equals ListenPort, but in mode separate each family's device needs a port of its own; change one")
	}
	w.planned = true
	return plan, nil
}

// deviceFamilies returns one index into w.devices for each device in use.
func (w *wireGuard) deviceFamilies(node model.Node) []subnet.Family {
	if w.mode == modeSeparate {
		return node.Families()
	}
	return []subnet.Family{subnet.IPv4}
}

// PlanPeer adds a route that says no more than the network's. It is there to
// replace one that an earlier backend left, which would lead around the tunnel.
func (w *wireGuard) PlanPeer(node model.Node, lease subnet.Lease, family subnet.Family) (model.PeerPlan, error) {
	key, _, err := w.locate(node, lease, family)
	if err != nil {
		return model.PeerPlan{}, err
	}
	route := kernel.Route{Dst: lease.Endpoints[family].Subnet, Link: w.devices[family].name}
	return model.PeerPlan{Entries: kernel.Entries{Routes: []kernel.Route{route}}, Identity: "WireGuard key " + key.String()}, nil
}

func (*wireGuard) Name() string { return "wireguard" }

// Start starts no watch, because WireGuard sends no events.
func (w *wireGuard) Start(env subsystem.Env) (bool, error) {
	w.key.path = keyPath(env.StateDir)
	for _, device := range w.devices {
		device.journal = env.Journal
	}
	return true, nil
}

// Remove removes the key, unless WIREGUARD_KEY_FILE put it elsewhere. The
// devices go with the plan.
func (*wireGuard) Remove(_ context.Context, removal *subsystem.Removal) error {
	removal.Files(filepath.Join(removal.StateDir, keyFile))
	return nil
}

func (w *wireGuard) Sync(pass *model.Pass) error {
	w.updatePeers(pass)
	errs := []error{w.key.save()}
	for _, family := range w.deviceFamilies(pass.Node) {
		errs = append(errs, w.devices[family].sync(pass))
	}
	return errors.Join(errs...)
}

// updatePeers tells the devices which peers they should have.
func (w *wireGuard) updatePeers(pass *model.Pass) {
	plan := func(peer *model.Peer, family subnet.Family) {
		if key, endpoint, err := w.locate(pass.Node, *peer.Lease, family); err == nil {
			w.devices[family].allow(key, peer.Lease.Name, endpoint, peer.Lease.Endpoints[family].Subnet)
		}
	}
	if pass.Replanned {
		for _, device := range w.devices {
			device.clearPeers()
		}
		for name, peer := range pass.Peers {
			plan(peer, name.Family)
		}
		return
	}
	// Departures come first, because a key may move from one lease to another.
	for _, change := range pass.Changed {
		if change.Old == nil {
			continue
		}
		if key, _, err := w.locate(pass.Node, *change.Old.Lease, change.Family); err == nil {
			w.devices[change.Family].disallow(key, change.Family)
		}
	}
	for _, change := range pass.Changed {
		if change.New != nil {
			plan(change.New, change.Family)
		}
	}
}
