package policy

import "net/netip"

func (c *Cluster) Contains(group *Group, addr netip.Addr) (port uint16, member bool) {
	return c.contains(group, addr)
}
