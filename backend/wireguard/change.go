package wireguard

import (
	"crypto/sha256"
	"encoding/hex"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/backend"
	"twill/internal/model"
	"twill/subnet"
)

var interimNames = [2]string{"flannel-wg2", "flannel-wg2-v6"}

func (w *wireGuard) Format() backend.Format {
	format := backend.Format{Mode: string(w.mode)}
	if w.presharedKey != (wgtypes.Key{}) {
		sum := sha256.Sum256(append([]byte("twill preshared key "), w.presharedKey[:]...))
		format.PSKHash = hex.EncodeToString(sum[:4])
	}
	return format
}

// Conflicts is true of any setting that would end sessions if it changed in place.
func (w *wireGuard) Conflicts(running backend.Backend) bool {
	other, ok := running.(*wireGuard)
	if !ok || other.devices[subnet.IPv4].name != w.devices[subnet.IPv4].name {
		return false
	}
	// PlanNode reports a key that cannot be read. One with no file is the running one.
	newKey := w.key.load() == nil && w.key.saved && w.key.public != other.key.public
	return newKey || w.Format() != other.Format() || w.ports != other.ports
}

// Interim listens on the two ports after the configured ones.
func (w *wireGuard) Interim() backend.Backend {
	interim := &wireGuard{mode: w.mode, mtu: w.mtu, presharedKey: w.presharedKey}
	last := max(w.ports[subnet.IPv4], w.ports[subnet.IPv6])
	interim.ports = [2]int{last + 1, last + 2}
	interim.makeDevices(interimNames, w.devices[subnet.IPv4].keepalive)
	return interim
}

// keepPublishedKey goes on with the key of a running device while peers know the
// node by it, though the file has a new one.
func (w *wireGuard) keepPublishedKey(node model.Node, own subnet.Lease) {
	family := w.deviceFamilies(node)[0]
	data, err := w.published(own, family)
	if err != nil || data.key == w.key.public {
		return
	}
	if live, err := readDevice(w.devices[family].name); err == nil && live.PublicKey == data.key {
		w.key.private, w.key.public = live.PrivateKey, live.PublicKey
	}
}

// Verify reports whether every device has a session with the peer, and has the
// next Sync ask for those that are missing.
func (w *wireGuard) Verify(node model.Node, lease subnet.Lease) bool {
	verified := true
	for _, family := range node.Families() {
		key, _, err := w.locate(node, lease, family)
		if err != nil || !lease.Endpoints[family].Subnet.IsValid() {
			continue
		}
		d := w.devices[family]
		if p := d.peers[key]; p == nil || time.Since(p.lastHandshake) > sessionLife {
			verified, d.unverified[key] = false, true
		}
	}
	return verified
}
