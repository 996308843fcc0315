package bgp

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/osrg/gobgp/v4/api"
	"github.com/osrg/gobgp/v4/pkg/apiutil"
	packet "github.com/osrg/gobgp/v4/pkg/packet/bgp"
	"github.com/osrg/gobgp/v4/pkg/server"

	"twill/subnet"
)

// retrySeconds is the pause between attempts to connect. Routers cannot call
// the node, so GoBGP's two minutes would be the length of every outage.
const retrySeconds = 2

var unicast = [2]packet.Family{subnet.IPv4: packet.RF_IPv4_UC, subnet.IPv6: packet.RF_IPv6_UC}

// oneSpeaker is held by the speaker that is running. GoBGP keeps settings in
// globals, and a backend's speaker may start while the last backend's ends.
var oneSpeaker sync.Mutex

// A speaker is a GoBGP server that runs one setup.
type speaker struct {
	bgp   *server.BgpServer
	setup setup
	// muteEvents stops events from reaching the rib and the log.
	muteEvents context.CancelFunc
}

func startSpeaker(ctx context.Context, r *rib, log *slog.Logger, wake func()) (*speaker, error) {
	oneSpeaker.Lock()
	ctx, muteEvents := context.WithCancel(ctx)
	s := &speaker{setup: r.setup, muteEvents: muteEvents}
	s.bgp = server.NewBgpServer(server.LoggerOption(slog.New(warnings{log.Handler(), ctx.Err}), new(slog.LevelVar)))
	go s.bgp.Serve()
	rerank := func(router netip.Addr) error { return s.rerank(ctx, router, r.down()) }
	if err := s.start(ctx, listener{r, log, wake, rerank, ctx.Err}); err != nil {
		s.stop()
		return nil, fmt.Errorf("start BGP: %w", err)
	}
	return s, nil
}

func (s *speaker) start(ctx context.Context, l listener) error {
	// Listening on port 179 would take a capability, and the port from a routing daemon on the node.
	global := &api.Global{Asn: s.setup.asn, RouterId: s.setup.routerID.String(), ListenPort: -1}
	if err := s.bgp.StartBgp(ctx, &api.StartBgpRequest{Global: global}); err != nil {
		return err
	}
	if err := filter(ctx, s.bgp, s.setup, nil); err != nil {
		return err
	}
	if err := s.bgp.WatchEvent(ctx, l.callbacks(), server.WatchBestPath(false), server.WatchEor(false), server.WatchPeer()); err != nil {
		return err
	}
	// The subnets go in first: a router drops what End-of-RIB finds unannounced.
	for family, own := range s.setup.subnets {
		if own.IsValid() {
			if err := s.announce(own, s.setup.addresses[family]); err != nil {
				return fmt.Errorf("announce %s: %w", own, err)
			}
		}
	}
	for _, r := range s.setup.routers {
		if err := s.bgp.AddPeer(ctx, &api.AddPeerRequest{Peer: s.setup.neighbor(r)}); err != nil {
			return fmt.Errorf("add the router %s: %w", r.address, err)
		}
	}
	return nil
}

// rerank ranks a router's routes again after its session came or went. GoBGP
// takes even a router that fell silent to be restarting, and would go on
// preferring its routes to a live one's for minutes.
func (s *speaker) rerank(ctx context.Context, router netip.Addr, down []netip.Addr) error {
	if err := filter(ctx, s.bgp, s.setup, down); err != nil {
		return err
	}
	return s.bgp.ResetPeer(ctx, &api.ResetPeerRequest{Address: router.String(), Soft: true, Direction: api.ResetPeerRequest_DIRECTION_IN})
}

func (s *speaker) announce(own netip.Prefix, nextHop netip.Addr) error {
	prefix, err := packet.NewIPAddrPrefix(own)
	if err != nil {
		return err
	}
	family := unicast[subnet.FamilyOf(own.Addr())]
	reach, err := packet.NewPathAttributeMpReachNLRI(family, []packet.PathNLRI{{NLRI: prefix}}, nextHop)
	if err != nil {
		return err
	}
	attributes := []packet.PathAttributeInterface{packet.NewPathAttributeOrigin(packet.BGP_ORIGIN_ATTR_TYPE_IGP), reach}
	if standard := s.setup.communities.standard; len(standard) > 0 {
		attributes = append(attributes, packet.NewPathAttributeCommunities(standard))
	}
	if large := s.setup.communities.large; len(large) > 0 {
		attributes = append(attributes, packet.NewPathAttributeLargeCommunities(large))
	}
	path := &apiutil.Path{Family: family, Nlri: prefix, Attrs: attributes, Age: time.Now().Unix()}
	_, err = s.bgp.AddPath(apiutil.AddPathRequest{Paths: []*apiutil.Path{path}})
	return err
}

func (s setup) neighbor(r router) *api.Peer {
	peer := &api.Peer{
		Conf: &api.PeerConf{
			NeighborAddress: r.address.String(), PeerAsn: r.asn, AuthPassword: s.password,
			// Racks may share an AS number. A node passes no route on, so none can loop.
			AllowOwnAsn: math.MaxUint8,
		},
		Transport:    &api.Transport{LocalAddress: s.addresses[subnet.FamilyOf(r.address)].String()},
		EbgpMultihop: &api.EbgpMultihop{Enabled: slices.Contains(s.distant, r.address)},
		Timers:       &api.Timers{Config: &api.TimersConfig{HoldTime: uint64(s.holdTime), ConnectRetry: retrySeconds}},
		GracefulRestart: &api.GracefulRestart{
			Enabled: true, RestartTime: uint32(s.restartTime),
			// The kernel has gone on forwarding, so every start is a restart. What
			// the node announces depends on no router, so there is nothing to defer.
			LocalRestarting: true, DeferralTime: 1,
		},
	}
	for _, family := range subnet.Families {
		if s.networks.Has(family) {
			peer.AfiSafis = append(peer.AfiSafis, &api.AfiSafi{
				Config:            &api.AfiSafiConfig{Family: apiutil.ToApiFamily(unicast[family].Afi(), unicast[family].Safi()), Enabled: true},
				MpGracefulRestart: &api.MpGracefulRestart{Config: &api.MpGracefulRestartConfig{Enabled: true}},
			})
		}
	}
	return peer
}

// removeRouters sends a NOTIFICATION to each router that the next setup lacks, so
// that it drops the node's routes instead of waiting for the node to return.
func (s *speaker) removeRouters(ctx context.Context, next setup) error {
	s.muteEvents()
	for _, r := range s.setup.routers {
		if !slices.Contains(next.routers, r) {
			if err := s.bgp.DeletePeer(ctx, &api.DeletePeerRequest{Address: r.address.String()}); err != nil {
				return fmt.Errorf("end the session with %s: %w", r.address, err)
			}
		}
	}
	return nil
}

// stop closes the sessions with no NOTIFICATION, so routers keep the node's routes.
func (s *speaker) stop() {
	defer oneSpeaker.Unlock()
	s.muteEvents()
	// StopBgp fails only if the server never started. Stop alone would notify,
	// but it is what ends the server's last goroutines.
	_ = s.bgp.StopBgp(context.Background(), &api.StopBgpRequest{AllowGracefulRestart: true})
	s.bgp.Stop()
}
