package stores

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
	"twill/subnet"
	"twill/subnet/etcd"
)

// An etcdNetwork is one prefix in an etcd that several tests share.
type etcdNetwork struct {
	t      *testing.T
	c      *lab.Cluster
	prefix string
	relay  *relay
	log    *os.File
	// onLog, if set, runs in a store's own goroutine with each line that it logs.
	onLog func(line string)
}

func TestEtcd(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	for name, test := range map[string]func(*testing.T, *etcdNetwork){
		"fifty at once":       fiftyGetDistinctSubnets,
		"configuration":       waitsForAGoodConfiguration,
		"full network":        waitsForAFreeSubnet,
		"renewal":             renewsWithoutAWrite,
		"expiry":              survivesExpiry,
		"reservation":         usesItsReservation,
		"change of address":   keepsItsSubnetAtANewAddress,
		"clone":               keepsItsSubnetFromAClone,
		"change of network":   followsTheNetworkAtRestart,
		"one address for two": twoHostsWithOneAddressAreTold,
		"garbage":             reportsGarbage,
		"compaction":          survivesCompaction,
		"absent hosts":        reservationsOfAbsentHostsAreNoPeers,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newEtcdNetwork(t, c, "/"+name))
		})
	}
}

func newEtcdNetwork(t *testing.T, c *lab.Cluster, prefix string) *etcdNetwork {
	log, err := os.CreateTemp(t.TempDir(), "log")
	must(t, err)
	t.Cleanup(func() { _ = log.Close() })
	n := &etcdNetwork{t: t, c: c, prefix: prefix, relay: newRelay(t, c), log: log}
	n.put("config", netConf)
	return n
}

func (n *etcdNetwork) start(claim subnet.Claim) *follower {
	n.t.Helper()
	options := etcd.Options{Prefix: n.prefix, RenewMargin: time.Hour, Log: slog.New(slog.NewTextHandler(n, nil))}
	options.Server.Endpoints = []string{"unix://" + n.relay.path}
	store, err := etcd.New(options)
	must(n.t, err)
	store.Publish(claim)
	return follow(n.t, store)
}

func (n *etcdNetwork) put(key, value string, options ...clientv3.OpOption) (revision int64) {
	n.t.Helper()
	answer, err := n.c.Etcd.Client.Put(n.t.Context(), n.prefix+"/"+key, value, options...)
	must(n.t, err)
	return answer.Header.Revision
}

func (n *etcdNetwork) remove(key string) {
	n.t.Helper()
	_, err := n.c.Etcd.Client.Delete(n.t.Context(), n.prefix+"/"+key)
	must(n.t, err)
}

// only returns the network's one lease.
func (n *etcdNetwork) only() *mvccpb.KeyValue {
	n.t.Helper()
	answer, err := n.c.Etcd.Client.Get(n.t.Context(), n.prefix+"/subnets/", clientv3.WithPrefix())
	if err != nil || len(answer.Kvs) != 1 {
		n.t.Fatalf("want one lease, got %v, %v", answer, err)
	}
	return answer.Kvs[0]
}

// Write takes the stores' log.
func (n *etcdNetwork) Write(line []byte) (int, error) {
	if n.onLog != nil {
		n.onLog(string(line))
	}
	return n.log.Write(line)
}

func (n *etcdNetwork) awaitLog(text string) {
	n.t.Helper()
	lab.Eventually(n.t, func() error {
		if log, _ := os.ReadFile(n.log.Name()); !strings.Contains(string(log), text) {
			return fmt.Errorf("no store has logged %q", text)
		}
		return nil
	})
}

// A relay leads from a socket in the test's own namespace to etcd.
type relay struct {
	t    *testing.T
	c    *lab.Cluster
	path string
	cut  func()
}

func newRelay(t *testing.T, c *lab.Cluster) *relay {
	r := &relay{t: t, c: c, path: filepath.Join(t.TempDir(), "s")}
	r.restore()
	t.Cleanup(func() { r.cut() })
	return r
}

func (r *relay) restore() {
	ctx, cancel := context.WithCancel(r.t.Context())
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", r.path)
	must(r.t, err)
	var running sync.WaitGroup
	r.cut = func() { cancel(); _ = listener.Close(); running.Wait() }
	running.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			running.Go(func() {
				defer client.Close()
				if server, err := r.c.Outside.DialContext(ctx, "tcp", "127.0.0.1:2379"); err == nil {
					defer server.Close()
					go func() { _, _ = io.Copy(server, client) }()
					go func() { _, _ = io.Copy(client, server) }()
					<-ctx.Done()
				}
			})
		}
	})
}

func leaseOf(host int) string {
	return fmt.Sprintf(`{"PublicIP":"192.0.2.%d","BackendType":"vxlan"}`, host)
}

// With exactly fifty subnets in each family, every one is fought over.
func fiftyGetDistinctSubnets(t *testing.T, n *etcdNetwork) {
	n.put("config", `{"Network":"10.5.0.0/16","SubnetLen":25,"SubnetMin":"10.5.10.0","SubnetMax":"10.5.34.128",
		"EnableIPv6":true,"IPv6Network":"fd00:5::/48","IPv6SubnetMax":"fd00:5:0:32::"}`)
	var stores []*follower
	for range 50 {
		stores = append(stores, n.start(subnet.Claim{}))
	}
	for _, store := range stores {
		store.awaitPeers()
	}
	for i, store := range stores {
		store.Publish(claimAt(i + 1))
	}
	held := map[netip.Prefix]bool{}
	for _, store := range stores {
		store.awaitPublished()
		for _, s := range store.await("49 peers", func(k knowledge) bool { return len(k.peers) == 49 }).Own.Subnets() {
			held[s] = true
		}
	}
	for i := range 50 {
		for _, text := range []string{fmt.Sprintf("10.5.%d.%d/25", 10+i/2, i%2*128), fmt.Sprintf("fd00:5:0:%x::/64", i+1)} {
			expect(t, text+" is held", held[netip.MustParsePrefix(text)], true)
		}
	}
}

func waitsForAGoodConfiguration(t *testing.T, n *etcdNetwork) {
	n.remove("config")
	store := n.start(claimAt(1))
	store.awaitTrouble("write one with: etcdctl put /configuration/config")
	n.put("config", `{"Network":"10.5.0.0/16","SubnetLen":8}`)
	store.awaitTrouble("etcd key /configuration/config: SubnetLen")
	n.put("config", "\uFEFF{\r\n\"network\": \"10.5.0.0/16\"\r\n}\r\n")
	before := store.awaitPublished()

	n.put("config", `{"Network":"10.6.0.0/16"}`)
	n.awaitLog("restart twill to apply it")
	n.remove("config")
	n.awaitLog("the old one stays in use")
	expect(t, "configuration", store.awaitPublished().Config, before.Config)
}

func waitsForAFreeSubnet(t *testing.T, n *etcdNetwork) {
	n.put("config", `{"Network":"10.5.0.0/22"}`)
	n.put("subnets/10.5.1.0-24", leaseOf(8))
	n.put("subnets/10.5.2.0-23", leaseOf(9))
	store := n.start(claimAt(1))
	store.awaitTrouble("the network 10.5.0.0/22 is full")
	n.remove("subnets/10.5.1.0-24")
	expect(t, "lease", store.awaitPublished().Own.Name, "10.5.1.0-24")
}

func renewsWithoutAWrite(t *testing.T, n *etcdNetwork) {
	store := n.start(claimAt(1))
	store.awaitPublished()
	client, first := n.c.Etcd.Client, n.only()
	left, err := client.TimeToLive(t.Context(), clientv3.LeaseID(first.Lease))
	must(t, err)
	expect(t, "the lease's length", left.GrantedTTL, 24*3600)

	// Move it to a lease short enough to watch, or a longer one if the machine is too slow for that.
	for seconds := int64(4); seconds <= 64; seconds *= 2 {
		short, err := client.Grant(t.Context(), seconds)
		must(t, err)
		written, err := client.Put(t.Context(), string(first.Key), string(first.Value), clientv3.WithLease(short.ID))
		if err == nil && isRenewedTwice(t, client, short) {
			if now, err := client.Get(t.Context(), string(first.Key)); err == nil && len(now.Kvs) == 1 && now.Kvs[0].Lease == int64(short.ID) {
				expect(t, "the key's revision", now.Kvs[0].ModRevision, written.Header.Revision)
				return
			}
		}
	}
	t.Error("every short lease expired")
}

// isRenewedTwice watches the time that a lease has left, until it has jumped up twice or run out.
func isRenewedTwice(t *testing.T, client *clientv3.Client, lease *clientv3.LeaseGrantResponse) bool {
	for last, jumps := lease.TTL, 0; jumps < 2; time.Sleep(50 * time.Millisecond) {
		left, err := client.TimeToLive(t.Context(), lease.ID)
		if must(t, err); left.TTL < 0 {
			return false
		}
		if left.TTL > last {
			jumps++
		}
		last = left.TTL
	}
	return true
}

func survivesExpiry(t *testing.T, n *etcdNetwork) {
	store := n.start(claimAt(1))
	own := store.awaitPublished().Own.Name
	_, err := n.c.Etcd.Client.Revoke(t.Context(), clientv3.LeaseID(n.only().Lease))
	must(t, err)
	n.awaitLog("had expired or was deleted; took the same subnet again")
	expect(t, "key", string(n.only().Key), "/expiry/subnets/"+own)

	n.relay.cut()
	store.awaitTrouble("check --etcd-endpoints")
	n.remove("subnets/" + own)
	granted, err := n.c.Etcd.Client.Grant(t.Context(), 3600)
	must(t, err)
	n.put("subnets/"+own, leaseOf(2), clientv3.WithLease(granted.ID))
	n.relay.restore()
	n.awaitLog("went to another node")
	store.awaitPublished()
	expect(t, "the new holder", store.awaitPeers(own).peers[own].Endpoints[subnet.IPv4].PublicIP.String(), "192.0.2.2")
}

func usesItsReservation(t *testing.T, n *etcdNetwork) {
	n.put("config", `{"Network":"10.5.0.0/16","SubnetMax":"10.5.99.0"}`)
	leased := n.start(claimAt(1))
	leased.awaitPublished()
	leased.stop()

	n.put("subnets/10.6.0.0-24", `{"PublicIP":"192.0.2.1"}`)
	store := n.start(claimAt(1))
	store.awaitTrouble("reservation /reservation/subnets/10.6.0.0-24 does not fit the network")
	n.put("subnets/10.5.200.0-23", `{"PublicIP":"192.0.2.1"}`)
	n.remove("subnets/10.6.0.0-24")
	expect(t, "lease", store.awaitPublished().Own.Name, "10.5.200.0-23")
	expect(t, "the reservation's expiry", n.only().Lease, 0)
	store.awaitPeers()
}

// With no backend type they would pass for Flannel's udp nodes, and hold every agent to that backend.
func reservationsOfAbsentHostsAreNoPeers(_ *testing.T, n *etcdNetwork) {
	n.put("subnets/10.244.2.0-24", `{"PublicIP": "192.0.2.2"}`)
	n.put("subnets/10.244.3.0-24", `{"PublicIP":"192.0.2.3","PublicIPv6":null}`)
	store := n.start(claimAt(1))
	store.awaitPeers("10.244.3.0-24")
	n.put("subnets/10.244.2.0-24", `{"PublicIP":"192.0.2.2","PublicIPv6":null}`)
	store.awaitPeers("10.244.2.0-24", "10.244.3.0-24")
}

// returning is the claim of a host that remembers a lease.
func returning(host int, last subnet.Lease) subnet.Claim {
	claim := claimAt(host)
	claim.Endpoints[subnet.IPv4].Subnet, claim.Former[subnet.IPv4] = last.Endpoints[subnet.IPv4].Subnet, last.Endpoints[subnet.IPv4].PublicIP
	return claim
}

func keepsItsSubnetAtANewAddress(t *testing.T, n *etcdNetwork) {
	store := n.start(claimAt(1))
	own := store.awaitPublished().Own
	store.Publish(claimAt(2))
	moved := store.await("the new address", func(k knowledge) bool { return k.Published && k.Own.Endpoints != own.Endpoints }).Own
	expect(t, "after a move while running", moved.Name, own.Name)
	store.stop()

	expect(t, "after a move while stopped", n.start(returning(3, moved)).awaitPublished().Own.Name, own.Name)
	n.only()
}

func keepsItsSubnetFromAClone(t *testing.T, n *etcdNetwork) {
	original := n.start(claimAt(1))
	own := original.awaitPublished().Own
	clone := n.start(returning(2, own))
	other := clone.await("a subnet of its own", func(k knowledge) bool { return k.Published && k.Own.Name != own.Name }).Own
	original.awaitPeers(other.Name)
	expect(t, "the original's lease", original.awaitPublished().Own.Endpoints, own.Endpoints)
}

func followsTheNetworkAtRestart(t *testing.T, n *etcdNetwork) {
	leaseUnder := func(config string) string {
		n.put("config", config)
		store := n.start(claimAt(1))
		defer store.stop()
		name := store.awaitPublished().Own.Name
		expect(t, "key", string(n.only().Key), n.prefix+"/subnets/"+name)
		return name
	}
	const v6 = `"EnableIPv6":true,"IPv6Network":"fd00:5::/48","IPv6SubnetMax":"fd00:5:0:1::"}`
	first := leaseUnder(netConf)
	expect(t, "with IPv6 added", leaseUnder(`{"Network":"10.244.0.0/16",`+v6), first+"&fd00:5:0:1::-64")
	expect(t, "with IPv6 taken away", leaseUnder(netConf), first)
	expect(t, "in another network", leaseUnder(`{"Network":"10.9.0.0/16","SubnetMax":"10.9.1.0"}`), "10.9.1.0-24")
	expect(t, "with IPv6 alone", leaseUnder(`{"EnableIPv4":false,`+v6), "0.0.0.0-0&fd00:5:0:1::-64")
}

func twoHostsWithOneAddressAreTold(t *testing.T, n *etcdNetwork) {
	twin := claimAt(2)
	twin.Endpoints[subnet.IPv4].PublicIP = claimAt(1).Endpoints[subnet.IPv4].PublicIP
	a, b := n.start(claimAt(1)), n.start(twin)
	now := func(knowledge) bool { return true }
	lab.Eventually(t, func() error {
		trouble := cmp.Or(a.await("", now).Trouble, b.await("", now).Trouble)
		if trouble == nil || !strings.Contains(trouble.Error(), "give each host an address of its own") {
			return fmt.Errorf("the trouble is %s", fmt.Sprint(trouble))
		}
		return nil
	})
}

func reportsGarbage(t *testing.T, n *etcdNetwork) {
	n.put("config", `{"Network":"10.5.0.0/16","SubnetMax":"10.5.2.0"}`)
	n.put("subnets/readme", "hello")
	n.put("subnets/10.5.1.0-24", "{")
	store := n.start(claimAt(1))
	expect(t, "lease", store.awaitPublished().Own.Name, "10.5.2.0-24")
	for name, peer := range store.awaitPeers("readme", "10.5.1.0-24").peers {
		expect(t, name+" has a defect", peer.Defect != "", true)
	}
}

// A store logs a changed configuration after it has read everything and before
// it watches, so a compaction at that moment is sure to get ahead of it.
func survivesCompaction(t *testing.T, n *etcdNetwork) {
	reached, compacted := make(chan struct{}), make(chan struct{})
	pause := sync.OnceFunc(func() {
		close(reached)
		select {
		case <-compacted:
		case <-t.Context().Done():
		}
	})
	n.onLog = func(line string) {
		if strings.Contains(line, "restart twill to apply it") {
			pause()
		}
	}
	store := n.start(claimAt(1))
	store.awaitPublished()
	n.relay.cut()
	n.put("config", netConf+" ")
	n.relay.restore()
	select {
	case <-reached:
	case <-time.After(lab.Patience):
		t.Fatal("the store did not read the configuration again")
	}

	n.put("subnets/10.244.0.0-24", leaseOf(2))
	_, err := n.c.Etcd.Client.Compact(t.Context(), n.put("unwatched", ""))
	must(t, err)
	close(compacted)
	n.awaitLog("etcd compacted changes")
	store.awaitPeers("10.244.0.0-24")
	store.awaitPublished()
}
