package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/connectivity"
)

var (
	errCompacted    = errors.New("the watch fell behind a compaction")
	errMoved        = errors.New("this node's address has changed")
	errDisconnected = errors.New("the connection was lost")
)

// A session is the store's work over one connection.
type session struct {
	*Store
	client *clientv3.Client
	// revision is the one up to which records is complete. Nothing is written
	// until it reaches awaited, so that no write rests on what is known to be stale.
	revision, awaited int64
	// notBefore holds back the next write, and races counts those lost in a row.
	notBefore time.Time
	races     int
	// spare is an etcd lease that was granted for a write that then lost a race.
	spare clientv3.LeaseID
	// renewed is the etcd lease that renewAt is for.
	renewed clientv3.LeaseID
	renewAt time.Time
	// problem is why this node has no lease, though etcd works.
	problem error
}

// runSession reads everything, and then follows etcd until something fails.
func (s *Store) runSession(ctx context.Context, wake func()) (err error) {
	ctx, cancel := context.WithCancelCause(clientv3.WithRequireLeader(ctx))
	defer func() {
		err = cmp.Or(context.Cause(ctx), err)
		cancel(nil)
	}()
	s.mu.Lock()
	s.endSession = cancel
	s.mu.Unlock()

	client, err := s.options.Server.connect(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	c := &session{Store: s, client: client}
	if err := c.readAll(ctx); err != nil {
		return err
	}
	// The client would reconnect in silence, and an outage go unreported.
	watching, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		if client.ActiveConnection().WaitForStateChange(watching, connectivity.Ready) && watching.Err() == nil {
			cancel(errDisconnected)
		}
	}()
	return c.follow(ctx, wake)
}

func (c *session) readAll(ctx context.Context) error {
	answer, err := c.client.Txn(ctx).Then(clientv3.OpGet(c.configKey), clientv3.OpGet(c.leaseDir, clientv3.WithPrefix())).Commit()
	if err != nil {
		return err
	}
	c.revision = answer.Header.Revision

	var config []byte
	for _, kv := range answer.Responses[0].GetResponseRange().Kvs {
		config = kv.Value
	}
	if c.setConfig(config); config == nil && c.network.config == nil {
		c.network.err = cmp.Or(c.checkV2(ctx), c.network.err)
	}

	if c.records == nil {
		c.records = map[string]*record{}
	}
	present := map[string]bool{}
	for _, kv := range answer.Responses[1].GetResponseRange().Kvs {
		name := c.nameOf(kv)
		present[name] = true
		c.setRecord(name, parseRecord(name, kv))
	}
	for name := range c.records {
		if !present[name] {
			c.setRecord(name, nil)
		}
	}
	return nil
}

func (c *session) nameOf(kv *mvccpb.KeyValue) string {
	return strings.TrimPrefix(string(kv.Key), c.leaseDir)
}

func (c *session) follow(ctx context.Context, wake func()) error {
	since := clientv3.WithRev(c.revision + 1)
	configs := c.client.Watch(ctx, c.configKey, since)
	leases := c.client.Watch(ctx, c.leaseDir, since, clientv3.WithPrefix())
	for {
		next, err := c.maintain(ctx)
		if err != nil {
			return err
		}
		c.post(c.problem, wake)
		var due <-chan time.Time
		if !next.IsZero() {
			due = time.After(time.Until(next))
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-c.claimed:
		case <-due:
		case response, open := <-configs:
			for _, event := range response.Events {
				c.setConfig(event.Kv.Value)
			}
			err = watchError(response, open)
		case response, open := <-leases:
			for _, event := range response.Events {
				c.observe(event)
			}
			err = watchError(response, open)
		}
		if err != nil {
			return err
		}
	}
}

func (c *session) observe(event *clientv3.Event) {
	c.revision = event.Kv.ModRevision
	if name := c.nameOf(event.Kv); event.Type == clientv3.EventTypeDelete {
		c.setRecord(name, nil)
	} else {
		c.setRecord(name, parseRecord(name, event.Kv))
	}
}

func watchError(response clientv3.WatchResponse, open bool) error {
	switch {
	case !open:
		return errDisconnected
	case response.CompactRevision != 0:
		return errCompacted
	case response.Err() != nil:
		return fmt.Errorf("the watch ended: %w", response.Err())
	}
	return nil
}
