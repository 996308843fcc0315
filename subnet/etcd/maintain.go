package etcd

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/subnet"
)

const (
	leaseTime = 24 * time.Hour
	// Renewing hourly costs next to nothing, and lets a node be off for a whole
	// day whenever it stops.
	renewInterval = time.Hour

	// Past a burst, writes over the node's own lease are spaced out: it takes
	// two agents with one address to need that many.
	rewriteBurst    = 10
	rewriteInterval = 5 * time.Second

	// After each lost race, the random pause may be this much longer.
	racePause    = 20 * time.Millisecond
	longestPause = 3 * time.Second
)

// maintain takes, rewrites or renews this node's lease, whichever is due. It
// returns when to come back if nothing happens before.
func (c *session) maintain(ctx context.Context) (next time.Time, err error) {
	claim := c.currentClaim()
	switch {
	case c.network.err != nil || claim.Backend == "":
		c.problem = c.network.err
		return time.Time{}, nil
	case c.revision < c.awaited:
		return time.Time{}, nil
	case time.Now().Before(c.notBefore):
		return c.notBefore, nil
	}
	own := c.findOwn(claim)
	if own != nil && c.network.fits(own) && holds(own.lease, claim) {
		c.problem, c.races = nil, 0
		c.hold(claim, own.lease.Name, own.created)
		return c.renew(ctx, own)
	}
	var write *change
	if write, c.problem = c.plan(claim, own); write == nil {
		return time.Time{}, nil
	}
	// Each step of a change of backend is a write, and no sign of a rival.
	nextStep := claim.Offers != c.offered
	if c.offered = claim.Offers; write.over != nil && !nextStep && !c.rewrites.Allow() {
		c.problem = fmt.Errorf("another agent keeps overwriting this node's lease %s; give each host an address of its own, with --iface or --public-ip", write.name)
		c.notBefore = time.Now().Add(rewriteInterval)
		return c.notBefore, nil
	}
	return c.notBefore, c.commit(ctx, claim, write)
}

// commit makes a write, unless etcd has changed in a way that bears on it.
func (c *session) commit(ctx context.Context, claim subnet.Claim, write *change) error {
	key := c.leaseDir + write.name
	var unchanged []clientv3.Cmp
	var expiry clientv3.LeaseID
	if write.over != nil {
		unchanged, expiry = append(unchanged, c.unchanged(write.over)), write.over.expiry
	} else {
		// A free key is not enough: two dual-stack keys can share one subnet.
		unchanged = append(unchanged, clientv3.Compare(clientv3.CreateRevision(c.leaseDir).WithPrefix(), "<", c.revision+1))
		if c.spare == clientv3.NoLease {
			granted, err := c.client.Grant(ctx, int64(leaseTime.Seconds()))
			if err != nil {
				return err
			}
			c.spare = granted.ID
		}
		expiry = c.spare
	}
	// Deletions come first: Flannel would let a later one undo the new route.
	var steps []clientv3.Op
	for _, r := range write.stale {
		unchanged, steps = append(unchanged, c.unchanged(r)), append(steps, clientv3.OpDelete(c.leaseDir+r.lease.Name))
	}
	steps = append(steps, clientv3.OpPut(key, string(write.value), clientv3.WithLease(expiry)))
	answer, err := c.client.Txn(ctx).If(unchanged...).Then(steps...).Commit()
	if err != nil {
		return err
	}
	if !answer.Succeeded {
		c.races++
		c.awaited, c.notBefore = c.revision+1, time.Now().Add(rand.N(min(time.Duration(c.races*c.races)*racePause, longestPause)))
		return nil
	}
	c.awaited = answer.Header.Revision
	if write.over == nil {
		c.spare = clientv3.NoLease
		c.announce(claim, write)
		c.hold(claim, write.name, answer.Header.Revision)
		return nil
	}
	if c.ownership.name == "" && !sameHost(write.over.lease.Endpoints, claim.Endpoints) {
		c.ownership.moved = true
	}
	c.hold(claim, write.name, write.over.created)
	return nil
}

func (c *session) unchanged(r *record) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(c.leaseDir+r.lease.Name), "=", r.modified)
}

func (c *session) hold(claim subnet.Claim, name string, created int64) {
	held, _ := parseName(name)
	c.ownership = ownership{name: name, subnets: held, created: created, addresses: claim.Endpoints, moved: c.ownership.moved}
}

// announce logs an allocation, and what it means for the node's containers.
func (c *session) announce(claim subnet.Claim, write *change) {
	former := c.ownership.name
	if wanted := wantedSubnets(claim); former == "" && wanted != (subnets{}) {
		former = formatName(wanted)
	}
	switch log := c.options.Log.With("lease", write.name); former {
	case "":
		log.Info("took a lease in etcd")
	case write.name:
		log.Warn("this node's lease had expired or was deleted; took the same subnet again")
	default:
		log.Warn("this node's former lease went to another node or no longer fits the configuration; restart the containers that have its addresses", "former", former)
	}
}

// renew extends a lease when that is due. It changes no key, so no peer hears of it.
func (c *session) renew(ctx context.Context, own *record) (next time.Time, err error) {
	if own.reserved() {
		return time.Time{}, nil
	}
	if own.expiry == c.renewed && time.Now().Before(c.renewAt) {
		return c.renewAt, nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	answer, err := c.client.KeepAliveOnce(ctx, own.expiry)
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		// It has just expired, and the watch is about to say so.
		c.awaited = c.revision + 1
		return time.Time{}, nil
	} else if err != nil {
		return time.Time{}, err
	}
	c.renewed, c.renewAt = own.expiry, time.Now().Add(renewAfter(time.Duration(answer.TTL)*time.Second, c.options.RenewMargin))
	return c.renewAt, nil
}

func renewAfter(length, margin time.Duration) time.Duration {
	if length <= margin { // Someone put the key with a short lease.
		return length / 3
	}
	return min(length-margin, renewInterval)
}
