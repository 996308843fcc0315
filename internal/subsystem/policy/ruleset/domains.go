package ruleset

import (
	"iter"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// ResolvedSet holds a domain's tag, a pod's address, and an address that the pod may
// open connections to, until that expires. Package domains fills it.
func ResolvedSet(family subnet.Family) string { return inFamily("resolved", family) }

// OnceResolvedSet has the same elements, but keeps them for the connections that are open.
func OnceResolvedSet(family subnet.Family) string { return inFamily("once-resolved", family) }

// SetResolved says where the elements of those sets come from.
func (t *Tables) SetResolved(elements func(set string) iter.Seq[nft.Element]) { t.resolved = elements }

func (w ruleWriter) domain(domain policy.Domain, family subnet.Family) []match {
	key := nft.Concat(nft.Constant(domain.Tag()), w.view.client(family), w.view.server(family))
	declare := func(name string, expires bool) *object {
		return w.set(name, func() nft.Set { return nft.Set{Key: key, Expires: expires, Source: w.resolved(name)} })
	}
	resolved, once := declare(ResolvedSet(family), true), declare(OnceResolvedSet(family), false)
	return []match{
		{[]nft.Expr{nft.CtStatus.Has(nft.Confirmed), key.In(once.name)}, &family, once},
		{[]nft.Expr{key.In(resolved.name)}, &family, resolved},
	}
}
