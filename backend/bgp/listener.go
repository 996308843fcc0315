package bgp

import (
	"context"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	"github.com/osrg/gobgp/v4/pkg/apiutil"
	packet "github.com/osrg/gobgp/v4/pkg/packet/bgp"
	"github.com/osrg/gobgp/v4/pkg/server"

	"twill/subnet"
)

// A listener notes a speaker's events in its rib. They come in order, so
// End-of-RIB follows the routes that it ends.
type listener struct {
	rib  *rib
	log  *slog.Logger
	wake func()
	// rerank is called when a router's session has come or gone.
	rerank func(router netip.Addr) error
	// ended returns an error once the speaker is stopping. GoBGP withdraws
	// every route then, and the kernel must keep them.
	ended func() error
}

func (l listener) callbacks() server.WatchEventMessageCallbacks {
	return server.WatchEventMessageCallbacks{OnBestPath: l.bestPaths, OnPathEor: l.endOfRIB, OnPeerUpdate: l.stateChange}
}

func (l listener) bestPaths(paths []*apiutil.Path, _ time.Time) {
	if l.ended() != nil {
		return
	}
	for _, path := range paths {
		prefix, isPrefix := path.Nlri.(*packet.IPAddrPrefix)
		if !isPrefix || !path.PeerAddress.IsValid() { // The node's own have no router.
			continue
		}
		var best offer
		if !path.Withdrawal {
			best = offer{router: path.PeerAddress, nextHop: nextHop(path)}
		}
		l.rib.setBest(prefix.Prefix.Masked(), best)
	}
	l.wake()
}

func nextHop(path *apiutil.Path) netip.Addr {
	var hop netip.Addr
	for _, attribute := range path.Attrs {
		switch attribute := attribute.(type) {
		case *packet.PathAttributeNextHop:
			hop = attribute.Value
		case *packet.PathAttributeMpReachNLRI:
			if attribute.Nexthop.IsUnspecified() { // A router with no global address on the link.
				return attribute.LinkLocalNexthop
			}
			return attribute.Nexthop.Unmap()
		}
	}
	return hop
}

func (l listener) endOfRIB(marker *apiutil.Path, _ time.Time) {
	for _, family := range subnet.Families {
		if marker.Family == unicast[family] {
			l.rib.endOfRIB(marker.PeerAddress, family)
		}
	}
	l.wake()
}

func (l listener) stateChange(event *apiutil.WatchEventMessage_PeerEvent, _ time.Time) {
	if l.ended() != nil || event.Type != apiutil.PEER_EVENT_STATE {
		return
	}
	peer := event.Peer.State
	router, up := event.Peer.Conf.NeighborAddress, peer.SessionState == packet.BGP_FSM_ESTABLISHED
	var carried [2]bool
	for _, capability := range peer.RemoteCap {
		if offered, ok := capability.(*packet.CapMultiProtocol); ok {
			for _, family := range subnet.Families {
				carried[family] = carried[family] || offered.CapValue == unicast[family] && l.rib.setup.networks.Has(family)
			}
		}
	}
	state := strings.ToLower(strings.TrimPrefix(peer.SessionState.String(), "BGP_FSM_"))
	defer l.wake()
	if flipped := l.rib.setState(router, state, up, carried); !flipped {
		return
	}
	if up {
		l.log.Info("BGP session established", "router", router, "ipv4", carried[subnet.IPv4], "ipv6", carried[subnet.IPv6])
	} else {
		l.log.Warn("BGP session lost", "router", router, "reason", peer.DisconnectMessage)
	}
	if err := l.rerank(router); err != nil && l.ended() == nil {
		l.log.Warn("cannot rank a router's routes again", "router", router, "error", err)
	}
}

// warnings passes on what GoBGP warns of, such as a router's NOTIFICATION,
// until the speaker has ended. The rest of its log is about its own workings.
type warnings struct {
	slog.Handler
	ended func() error
}

func (w warnings) Enabled(_ context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && w.ended() == nil
}

func (w warnings) WithAttrs(attrs []slog.Attr) slog.Handler {
	return warnings{w.Handler.WithAttrs(attrs), w.ended}
}
