package wireguard

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/lab/sandbox"
	"twill/internal/model"
	"twill/subnet"
)

// The sandbox has a /run of its own, for Flannel's key.
func TestMain(m *testing.M) { sandbox.Main(m) }

var (
	addr    = netip.MustParseAddr
	prefix  = netip.MustParsePrefix
	someKey = wgtypes.Key{1, 2, 3}
)

func build(options string) *wireGuard {
	w, _ := New(subnet.ReadKeys("Backend", []byte(options))).(*wireGuard)
	return w
}

func dualStackNode() model.Node {
	return model.Node{
		Networks: subnet.Networks{prefix("10.244.0.0/16"), prefix("fd00::/56")},
		Subnets:  [2]netip.Prefix{prefix("10.244.1.0/24"), prefix("fd00:0:0:1::/64")},
		Underlay: [2]model.Underlay{
			{MTU: 1500, Address: addr("192.168.0.1"), Public: addr("192.168.0.1")},
			{MTU: 1500, Address: addr("2001:db8::1"), Public: addr("2001:db8::1")},
		},
	}
}

// flannelLease is as Flannel publishes it in every mode.
func flannelLease(v4, v6 string) subnet.Lease {
	return subnet.Lease{Endpoints: [2]subnet.Endpoint{
		{Subnet: prefix("10.244.2.0/24"), PublicIP: addr(v4), Data: leaseData{someKey, 51820}.marshal()},
		{Subnet: prefix("fd00:0:0:2::/64"), PublicIP: addr(v6), Data: leaseData{someKey, 51821}.marshal()},
	}}
}

func TestModeChoosesTheEndpoint(t *testing.T) {
	ipv6Only := flannelLease("192.168.0.2", "fd01::2")
	ipv6Only.Endpoints[subnet.IPv4] = subnet.Endpoint{}
	for _, c := range []struct {
		mode string
		peer subnet.Lease
		want string
	}{
		{"separate", flannelLease("192.168.0.2", "fd01::2"), "[fd01::2]:51821"},
		{"ipv4", flannelLease("192.168.0.2", "2001:db8::2"), "192.168.0.2:51820"},
		{"ipv6", flannelLease("192.168.0.2", "fd01::2"), "[fd01::2]:51820"},
		{"auto", flannelLease("192.168.0.2", "fd01::2"), "192.168.0.2:51820"},
		{"auto", flannelLease("192.168.0.2", "2001:db8::2"), "[2001:db8::2]:51820"},
		{"auto", flannelLease("203.0.113.2", "2001:db8::2"), "203.0.113.2:51820"},
		{"auto", ipv6Only, "[fd01::2]:51820"},
	} {
		key, endpoint, err := build(`{"Mode":"`+c.mode+`"}`).locate(dualStackNode(), c.peer, subnet.IPv6)
		if err != nil || key != someKey || endpoint.String() != c.want {
			t.Errorf("mode %s: IPv6 pods go to %s at %s, error %v; want %s", c.mode, key, endpoint, err, c.want)
		}
	}
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

// start does with the key what an agent does, and returns it.
func start(t *testing.T, stateDir string) wgtypes.Key {
	t.Helper()
	key := nodeKey{path: keyPath(stateDir)}
	if err := key.load(); err != nil {
		t.Fatal(err)
	}
	if err := key.save(); err != nil {
		t.Fatal(err)
	}
	return key.private
}

func TestKeyOutlivesTheAgent(t *testing.T) {
	state := filepath.Join(t.TempDir(), "not yet made")
	if first := start(t, state); start(t, state) != first || start(t, t.TempDir()) == first {
		t.Error("want one key for each node, for ever")
	}
	if info, err := os.Stat(keyPath(state)); err != nil || info.Mode().Perm() != 0o400 {
		t.Errorf("the key's file is %v, error %v; want it for its owner to read only", info, err)
	}
}

func TestFlannelsKeyIsKeptPastAReboot(t *testing.T) {
	state := t.TempDir()
	writeFile(t, flannelKeyPath, someKey.String())
	start(t, state)
	if err := os.Remove(flannelKeyPath); err != nil {
		t.Fatal(err)
	}
	if start(t, state) != someKey {
		t.Error("the key changed")
	}
}

func TestKeyFileFromTheEnvironment(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	t.Setenv("WIREGUARD_KEY_FILE", path)
	writeFile(t, path, "\uFEFF"+someKey.String()+"\r\n\r\n")
	if start(t, t.TempDir()) != someKey {
		t.Error("the key is not the file's")
	}
	damaged := someKey.String()[:30]
	writeFile(t, path, damaged)
	err := fmt.Sprint((&nodeKey{path: path}).load())
	if !strings.Contains(err, path) || strings.Contains(err, damaged) {
		t.Errorf("got %q, want an error that names the file and not its content", err)
	}
}

func TestRoamingIsToldFromDamage(t *testing.T) {
	const published, behindNAT, other = "192.0.2.2:51820", "203.0.113.2:4000", "192.0.2.9:1"
	planned, now := &peer{endpoint: netip.MustParseAddrPort(published)}, time.Now()
	for _, audit := range []struct {
		what, endpoint string
		received       int64
		handshakeAge   time.Duration
		accepted       bool
	}{
		{"as planned", published, 100, time.Second, true},
		{"moved with no packet", other, 100, time.Second, false},
		{"moved by a packet", behindNAT, 200, time.Second, true},
		{"quiet since", behindNAT, 200, time.Minute, true},
		{"out of session", behindNAT, 200, time.Hour, false},
		{"idle as planned", published, 200, time.Hour, true},
	} {
		found := wgtypes.Peer{
			Endpoint:     net.UDPAddrFromAddrPort(netip.MustParseAddrPort(audit.endpoint)),
			ReceiveBytes: audit.received, LastHandshakeTime: now.Add(-audit.handshakeAge),
		}
		if got := planned.acceptsEndpoint(found, now); got != audit.accepted {
			t.Errorf("%s: accepted is %t", audit.what, got)
		}
	}
}

func TestUnknownPeersGoOnlyAfterTheCompleteList(t *testing.T) {
	d := &device{key: &nodeKey{}}
	live := &wgtypes.Device{Peers: []wgtypes.Peer{{PublicKey: someKey}}}
	if faults := d.compare(live, false, time.Now()); len(faults) != 0 {
		t.Errorf("before the list: %v", faults)
	}
	if faults := d.compare(live, true, time.Now()); len(faults) != 1 || !d.peerConfig(faults[0].peer, true).Remove {
		t.Errorf("after the list: %v", faults)
	}
}

// The kernel drops a peer's packets for a moment whenever its allowed IPs are replaced.
func TestOnlyWhatChangedIsWritten(t *testing.T) {
	d, pods := build(`{}`).devices[subnet.IPv4], prefix("10.244.2.0/24")
	d.clearPeers()
	for _, step := range []struct{ endpoint, want string }{
		{"192.0.2.2:1", "replace true, remove false"},
		{"192.0.2.2:1", ""},
		{"192.0.2.3:1", "replace false, remove false"},
		{"", "replace false, remove true"},
	} {
		if d.disallow(someKey, subnet.IPv4); step.endpoint != "" {
			d.allow(someKey, "peer", netip.MustParseAddrPort(step.endpoint), pods)
		}
		got := ""
		for _, p := range d.takeChanges().Peers {
			got += fmt.Sprintf("replace %t, remove %t", p.ReplaceAllowedIPs, p.Remove)
		}
		if got != step.want {
			t.Errorf("with the endpoint %q: wrote %q, want %q", step.endpoint, got, step.want)
		}
	}
}
