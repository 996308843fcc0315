// Package etcd is the store for hosts without Kubernetes. It reads the network's
// configuration from etcd, allocates this node's subnets there, and keeps their
// lease alive, with Flannel's keys and values.
package etcd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"path"
	"reflect"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"twill/internal/backoff"
	"twill/subnet"
)

// DefaultPrefix is Flannel's.
const DefaultPrefix = "/coreos.com/network"

// Options configures a Store.
type Options struct {
	Server Server
	Prefix string
	// RenewMargin is how long before its end a lease is renewed, at the latest.
	RenewMargin time.Duration
	Log         *slog.Logger
}

// A Store implements subnet.Store.
type Store struct {
	subnet.Mailbox
	options Options
	// configKey holds the configuration, and leaseDir starts each lease's key.
	configKey, leaseDir string
	// claimed tells Run that there is a new claim.
	claimed chan struct{}

	mu     sync.Mutex
	claim  subnet.Claim
	posted subnet.View
	// endSession ends Run's latest session, if it has had one.
	endSession context.CancelCauseFunc

	// The rest belongs to Run.
	network   network
	records   map[string]*record
	ownership ownership
	rewrites  *rate.Limiter
	// offered is what the last write had for offers.
	offered string
	// unposted names the records that changed since the last post.
	unposted map[string]struct{}
	// hidden names the record that the last post kept out of the peers.
	hidden string
}

// New returns a store. It sends nothing until Run.
func New(options Options) (*Store, error) {
	if err := options.Server.check(); err != nil {
		return nil, err
	}
	if options.RenewMargin < time.Minute || options.RenewMargin >= leaseTime {
		return nil, fmt.Errorf("--subnet-lease-renew-margin: %.0f is out of range; use 1 to %.0f minutes", options.RenewMargin.Minutes(), leaseTime.Minutes()-1)
	}
	if options.Server.ignoresTLSFiles() {
		options.Log.Warn("--etcd-endpoints has an http URL, which takes no certificate: traffic to etcd is not encrypted; use https")
	}
	return &Store{
		options:   options,
		configKey: path.Join(options.Prefix, "config"),
		leaseDir:  path.Join(options.Prefix, "subnets") + "/",
		claimed:   make(chan struct{}, 1),
		rewrites:  rate.NewLimiter(rate.Every(rewriteInterval), rewriteBurst),
		unposted:  map[string]struct{}{},
	}, nil
}

// Publish implements subnet.Store.
func (s *Store) Publish(claim subnet.Claim) {
	claim.Ready = false // etcd has no place for it.
	s.mu.Lock()
	defer s.mu.Unlock()
	if claim == s.claim {
		return
	}
	if claim.MovedFrom(s.claim) && s.endSession != nil {
		s.endSession(errMoved)
	}
	s.claim, s.posted.Published = claim, holds(s.posted.Own, claim)
	s.Post(s.posted, nil)
	select {
	case s.claimed <- struct{}{}:
	default:
	}
}

func (s *Store) currentClaim() subnet.Claim {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.claim
}

// Run implements subnet.Store. Each session starts from a full read, so one
// path serves for an outage, a compaction and a restore from a backup.
func (s *Store) Run(ctx context.Context, wake func()) {
	var pace backoff.Backoff
	for {
		began := time.Now()
		err := s.runSession(ctx, wake)
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, errMoved):
			continue
		case errors.Is(err, errCompacted):
			s.options.Log.Info("etcd compacted changes that this node had not seen yet; reading every lease again")
		default:
			s.post(s.options.Server.explain(err), wake)
		}
		if time.Since(began) > 2*requestTimeout {
			pace.Reset()
		}
		backoff.Sleep(ctx, pace.Next())
	}
}

// post hands the loop whatever has changed.
func (s *Store) post(trouble error, wake func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	view := subnet.View{Config: s.network.config, Listed: s.records != nil, Trouble: trouble}
	own := s.findOwn(s.claim)
	// Without trouble, a lease that is gone is about to be taken again.
	view.Unleased = trouble != nil && view.Config != nil && s.claim.Backend != "" && (own == nil || !s.network.fits(own))
	if own != nil {
		view.Own = own.lease
		for _, family := range subnet.Families {
			if !s.ownership.is(own) {
				view.Own.Endpoints[family].Subnet = netip.Prefix{}
			}
			if own.unclaimed {
				view.Own.Endpoints[family].PublicIP = netip.Addr{}
			}
		}
	}
	view.Published = holds(view.Own, s.claim)

	if view.Own.Name != s.hidden {
		s.unposted[s.hidden], s.unposted[view.Own.Name] = struct{}{}, struct{}{}
		delete(s.unposted, "")
		s.hidden = view.Own.Name
	}
	changes := make(subnet.Changes, len(s.unposted))
	for name := range s.unposted {
		changes[name] = nil
		if r := s.records[name]; r != nil && !r.unclaimed && name != s.hidden {
			changes[name] = &r.lease
		}
	}
	clear(s.unposted)
	if len(changes) > 0 || !reflect.DeepEqual(view, s.posted) {
		s.posted = view
		s.Post(view, changes)
		wake()
	}
}

// setRecord notes that a record changed or, if it is nil, is gone.
func (s *Store) setRecord(name string, r *record) {
	if old := s.records[name]; old == nil || r == nil || old.unclaimed != r.unclaimed || !old.lease.Equal(r.lease) {
		s.unposted[name] = struct{}{}
	}
	if s.records[name] = r; r == nil {
		delete(s.records, name)
	}
}
