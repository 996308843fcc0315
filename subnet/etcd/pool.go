package etcd

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"twill/subnet"
)

// choices is among how many free subnets a node draws its own. A draw makes it
// unlikely to get one whose lease has just expired and whose node may return.
const choices = 256

// A pool is the subnets of one family that may be handed out.
type pool struct {
	family   subnet.Family
	networks subnet.Networks
	subnet.Allocation
}

// newPools checks a configuration for use with etcd, and returns a pool for
// each family in use.
func newPools(config *subnet.Config) ([]pool, error) {
	if len(config.Networks) == 0 {
		return nil, fmt.Errorf(`%s: Network: missing; with etcd, give the range to take subnets from, such as "10.244.0.0/16"`, config.Source)
	}
	var pools []pool
	for _, family := range subnet.Families {
		if !config.Networks.Has(family) {
			continue
		}
		p := pool{family: family, networks: config.Networks.Of(family), Allocation: config.Allocation[family]}
		slices.SortFunc(p.networks, netip.Prefix.Compare)
		if err := cmp.Or(p.Err, p.settle()); err != nil {
			return nil, fmt.Errorf("%s: %w", config.Source, err)
		}
		pools = append(pools, p)
	}
	return pools, nil
}

// settle fills in the default length, and checks the bounds.
func (p *pool) settle() error {
	key := p.family.Key
	// As in Flannel, a network holds at least four subnets.
	smallest := slices.MaxFunc(p.networks, func(a, b netip.Prefix) int { return cmp.Compare(a.Bits(), b.Bits()) })
	shortest, longest := smallest.Bits()+2, smallest.Addr().BitLen()-2
	if shortest > longest {
		return fmt.Errorf("%s: %s is too small to split among nodes; use a /%d or wider", key("Network"), smallest, longest-2)
	}
	p.Len = cmp.Or(p.Len, max(shortest, [...]int{subnet.IPv4: 24, subnet.IPv6: 64}[p.family]))
	if p.Len < shortest {
		return fmt.Errorf("%s: %s does not hold four subnets of length %d; use %d to %d", key("SubnetLen"), smallest, p.Len, shortest, longest)
	}
	if err := cmp.Or(p.checkBound("SubnetMin", p.Min), p.checkBound("SubnetMax", p.Max)); err != nil {
		return err
	}
	if len(p.free(nil)) == 0 {
		return fmt.Errorf("%s: no subnet lies between %s and %s; raise it", key("SubnetMax"), key("SubnetMin"), p.Max)
	}
	return nil
}

func (p *pool) checkBound(key string, bound netip.Addr) error {
	switch first := netip.PrefixFrom(bound, p.Len).Masked().Addr(); {
	case !bound.IsValid():
	case !p.networks.Contains(bound):
		return fmt.Errorf("%s: %s is outside the network %s; choose an address inside it", p.family.Key(key), bound, p.networks)
	case first != bound:
		return fmt.Errorf("%s: %s is not the first address of a /%d; use %s", p.family.Key(key), bound, p.Len, first)
	}
	return nil
}

// allows reports whether a subnet is one of the pool's.
func (p *pool) allows(s netip.Prefix) bool {
	switch addr := s.Addr(); {
	case s.Bits() != p.Len || !p.networks.Covers(s), p.Max.IsValid() && p.Max.Less(addr):
		return false
	case p.Min.IsValid():
		return !addr.Less(p.Min)
	default:
		// The first subnet would put the network's own address on a device.
		return !slices.ContainsFunc(p.networks, func(n netip.Prefix) bool { return n.Addr() == addr })
	}
}

// pick returns wanted if that is free, and otherwise another free subnet.
func (p *pool) pick(wanted netip.Prefix, taken []netip.Prefix) (netip.Prefix, error) {
	// What lies outside the network is nobody's valid lease, and blocks nothing.
	taken = slices.DeleteFunc(slices.Clone(taken), func(t netip.Prefix) bool { return !p.networks.Covers(t) })
	if p.allows(wanted) && !slices.ContainsFunc(taken, wanted.Overlaps) {
		return wanted, nil
	}
	slices.SortFunc(taken, netip.Prefix.Compare)
	free := p.free(taken)
	if len(free) == 0 {
		key := p.family.Key
		return netip.Prefix{}, fmt.Errorf("the network %s is full: no /%d is free; delete the leases of nodes that are gone, or widen %s, %s or %s",
			p.networks, p.Len, key("Network"), key("SubnetMin"), key("SubnetMax"))
	}
	return free[rand.N(len(free))], nil
}

// free returns the first few subnets that overlap none of taken, which is sorted.
func (p *pool) free(taken []netip.Prefix) []netip.Prefix {
	var free []netip.Prefix
	for _, network := range p.networks {
		addr := network.Addr()
		if addr.Less(p.Min) {
			addr = p.Min
		}
		for network.Contains(addr) && len(free) < choices && (!p.Max.IsValid() || !p.Max.Less(addr)) {
			candidate := netip.PrefixFrom(addr, p.Len)
			for len(taken) > 0 && subnet.LastAddr(taken[0]).Less(addr) {
				taken = taken[1:]
			}
			if len(taken) > 0 && taken[0].Overlaps(candidate) {
				// Step over all of it: in IPv6 it may hold billions of subnets.
				candidate = netip.PrefixFrom(addr, min(p.Len, taken[0].Bits()))
			} else if p.allows(candidate) {
				free = append(free, candidate)
			}
			addr = subnet.LastAddr(candidate).Next()
		}
	}
	return free
}
