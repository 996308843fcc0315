package ipsec

import (
	"context"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"github.com/strongswan/govici/vici"

	"twill/internal/backoff"
)

const (
	childName = "pods"
	// callTimeout is generous: a list waits for handshakes that are being computed.
	callTimeout = time.Minute
	// eventBuffer is how many events may wait. The library drops any more.
	eventBuffer = 1024
)

// ikeProposals ends with the only one that Flannel has. The first is no weaker, and
// far cheaper for a node that greets every peer at each start.
var ikeProposals = []string{"aes256-sha256-ecp384", "aes256-sha256-modp4096"}

// A client is a connection to charon's control socket.
type client struct {
	session *vici.Session
	// events is closed when the connection ends.
	events chan vici.Event
}

// dial waits for charon to listen.
func dial(ctx context.Context, events ...string) (*client, error) {
	for ctx.Err() == nil {
		session, err := vici.NewSession(vici.WithSocketPath(socketPath()))
		if err != nil {
			backoff.Sleep(ctx, 20*time.Millisecond)
			continue
		}
		context.AfterFunc(ctx, func() { _ = session.Close() })
		c := &client{session, make(chan vici.Event, eventBuffer)}
		session.NotifyEvents(c.events)
		return c, session.Subscribe(events...)
	}
	return nil, ctx.Err()
}

func call[T any](ctx context.Context, c *client, command string, arguments T) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	message, err := vici.MarshalMessage(arguments)
	if err == nil {
		_, err = c.session.Call(ctx, command, message)
	}
	if err != nil {
		return fmt.Errorf("charon's command %s: %w", command, err)
	}
	return nil
}

// The keys of these types are those of swanctl.conf(5).
type (
	ikeConfig struct {
		Version     int                    `vici:"version"`
		LocalAddrs  []string               `vici:"local_addrs"`
		RemoteAddrs []string               `vici:"remote_addrs"`
		Proposals   []string               `vici:"proposals"`
		Encap       bool                   `vici:"encap"`
		MOBIKE      bool                   `vici:"mobike"`
		Unique      string                 `vici:"unique"`
		Local       authConfig             `vici:"local"`
		Remote      authConfig             `vici:"remote"`
		Children    map[string]childConfig `vici:"children"`
	}
	authConfig struct {
		Auth string `vici:"auth"`
		ID   string `vici:"id"`
	}
	childConfig struct {
		LocalTS      []string `vici:"local_ts"`
		RemoteTS     []string `vici:"remote_ts"`
		ESPProposals []string `vici:"esp_proposals"`
		ReqID        uint32   `vici:"reqid"`
		InterfaceIn  uint32   `vici:"if_id_in"`
		InterfaceOut uint32   `vici:"if_id_out"`
		Policies     bool     `vici:"policies"`
		RekeyTime    string   `vici:"rekey_time"`
		RandTime     string   `vici:"rand_time"`
		LifeTime     string   `vici:"life_time"`
		RekeyPackets uint32   `vici:"rekey_packets"`
		ReplayWindow int      `vici:"replay_window"`
	}
)

// loadKey sets one key for every identity.
func (c *client) loadKey(ctx context.Context, psk string) error {
	return call(ctx, c, "load-shared", map[string]string{"type": "IKE", "data": psk})
}

// load adds or replaces a connection. SAs that exist keep their settings, also when they are rekeyed.
func (c *client) load(ctx context.Context, name string, conn connection, o options, reqID uint32) error {
	return call(ctx, c, "load-conn", map[string]ikeConfig{name: {
		Version: 2, LocalAddrs: []string{conn.local.String()}, RemoteAddrs: []string{conn.remote.String()},
		Proposals: ikeProposals, Encap: o.udpEncap,
		// Otherwise a new charon would tell the peer to drop the SAs that are still in use.
		Unique: "never",
		Local:  authConfig{"psk", conn.public.String()}, Remote: authConfig{"psk", conn.remote.String()},
		Children: map[string]childConfig{childName: {
			LocalTS: texts(conn.localSubnets), RemoteTS: texts(conn.remoteSubnets), ESPProposals: []string{o.espProposal},
			ReqID: reqID, InterfaceIn: interfaceID(), InterfaceOut: interfaceID(),
			// The agent renews by time, and charon rekeys only before 32-bit sequence numbers run out.
			RekeyTime: "0", RandTime: "0", LifeTime: fmt.Sprint(int(lifeTime.Seconds())), RekeyPackets: 1 << 31,
			// Several CPUs send by one SA, which reorders more than the default of 32.
			ReplayWindow: 1024,
		}},
	}})
}

func texts(subnets [2]netip.Prefix) (valid []string) {
	for _, s := range subnets {
		if s.IsValid() {
			valid = append(valid, s.String())
		}
	}
	return valid
}

func (c *client) unload(ctx context.Context, name string) error {
	return call(ctx, c, "unload-conn", map[string]string{"name": name})
}

// initiate doesn't wait for the outcome.
func (c *client) initiate(ctx context.Context, name string) error {
	return call(ctx, c, "initiate", map[string]string{"ike": name, "child": childName, "timeout": "-1"})
}

// terminate deletes an IKE SA with its children, and tells the peer once. It fails
// only if the SA has just gone, or charon has.
func (c *client) terminate(ctx context.Context, sa ikeSA) {
	_ = call(ctx, c, "terminate", map[string]string{"ike-id": sa.ID, "force": "yes", "timeout": "-1"})
}

type (
	ikeSA struct {
		ID        string             `vici:"uniqueid"`
		State     string             `vici:"state"`
		Initiator bool               `vici:"initiator"`
		Children  map[string]childSA `vici:"child-sas"`
	}
	// A childSA is a pair of the kernel's SAs, one for each direction.
	childSA struct {
		// ID grows with each new one.
		ID        uint32 `vici:"uniqueid"`
		ReqID     uint32 `vici:"reqid"`
		State     string `vici:"state"`
		SPIIn     string `vici:"spi-in"`
		SPIOut    string `vici:"spi-out"`
		PacketsIn uint64 `vici:"packets-in"`
		// Age is in seconds.
		Age int `vici:"install-time"`
	}
)

// spis returns zeros for a child that has none yet.
func (c childSA) spis() (in, out uint32) {
	parse := func(text string) uint32 {
		spi, _ := strconv.ParseUint(text, 16, 32)
		return uint32(spi)
	}
	return parse(c.SPIIn), parse(c.SPIOut)
}

// list returns a connection's SAs, on a client that has subscribed to list-sa alone.
// The library's CallStreaming can take the reply before the events that precede it.
func (c *client) list(ctx context.Context, name string) (sas []ikeSA, err error) {
	if err := call(ctx, c, "list-sas", map[string]string{"ike": name}); err != nil {
		return nil, err
	}
	for len(c.events) > 0 {
		found := map[string]ikeSA{}
		if err := vici.UnmarshalMessage((<-c.events).Message, found); err != nil {
			return nil, fmt.Errorf("charon's list of SAs: %w", err)
		}
		sas = append(sas, found[name])
	}
	return sas, nil
}
