package etcd

import (
	"bytes"
	"fmt"
	"net/netip"

	"twill/subnet"
)

// SourcePrefix begins the Source of every configuration that comes from etcd.
const SourcePrefix = "etcd key "

// A network is the configuration in use, or the reason why there is none.
type network struct {
	// text is the key's latest value, which need not be the one in use.
	text   []byte
	config *subnet.Config
	pools  []pool
	err    error
}

// setConfig takes the configuration key's value, or nil if there is none. Once
// this node has its subnets, a change waits for the next start, as in Flannel:
// one mistyped value must not take down every node at once.
func (s *Store) setConfig(text []byte) {
	if s.network.config != nil && bytes.Equal(text, s.network.text) {
		return
	}
	next := parseNetwork(s.configKey, text)
	switch {
	case s.ownership.name == "":
		s.network = next
	case next.err != nil:
		s.options.Log.Warn("the configuration in etcd has become unusable; the old one stays in use until twill restarts", "error", next.err)
	default:
		s.options.Log.Warn("the configuration in etcd has changed; restart twill to apply it", "key", s.configKey)
	}
	s.network.text = text
}

func parseNetwork(key string, text []byte) network {
	if text == nil {
		return network{err: fmt.Errorf(`etcd has no network configuration at %s; write one with: etcdctl put %[1]s '{"Network": "10.244.0.0/16"}'`, key)}
	}
	config, err := subnet.ParseConfig(SourcePrefix+key, text)
	if err != nil {
		return network{err: err}
	}
	pools, err := newPools(config)
	if err != nil {
		return network{err: err}
	}
	return network{config: config, pools: pools}
}

// allocate returns a free subnet in each family: the wanted one where it can.
func (n network) allocate(wanted subnets, taken []*record) (held subnets, err error) {
	for _, p := range n.pools {
		prefixes := make(subnet.Networks, len(taken))
		for i, r := range taken {
			prefixes[i] = r.lease.Endpoints[p.family].Subnet
		}
		if held[p.family], err = p.pick(wanted[p.family], prefixes); err != nil {
			return subnets{}, err
		}
	}
	return held, nil
}

// fits reports whether a record's subnets may be used as they are. A
// reservation may lie anywhere in the network, and have any length.
func (n network) fits(r *record) bool {
	held := r.lease.Subnets()
	for _, p := range n.pools {
		s := held[p.family]
		if !p.allows(s) && (!r.reserved() || !p.networks.Covers(s) || s.Bits() > s.Addr().BitLen()-2) {
			return false
		}
		held[p.family] = netip.Prefix{}
	}
	return held == subnets{}
}
