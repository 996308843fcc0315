package nft

import (
	"errors"
	"fmt"
	"hash/fnv"
	"iter"
	"maps"
	"slices"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"
)

// A Shared is a table that several processes keep, taking turns under a lock of
// their own. Unlike a Table it remembers nothing, and reads the kernel to learn
// what differs. Its sets have no intervals, and a chain without a hook jumps to
// no other such chain that comes or goes.
//
// Adding is quick. Deleting anything makes Conn.Close wait for an RCU grace period.
type Shared struct {
	conn *Conn
	id   ID
	// spares, if set, selects what Replace leaves although it is not wanted.
	spares func(chain string) bool
}

// Shared returns the shared table with this ID.
func (c *Conn) Shared(id ID) Shared { return Shared{conn: c, id: id} }

// Sparing returns the table with a Replace that leaves the chains that spares selects,
// and the elements that lead to them. It is asked about "" for elements that lead nowhere.
func (s Shared) Sparing(spares func(chain string) bool) Shared {
	s.spares = spares
	return s
}

func (s Shared) spared(chain string) bool { return s.spares != nil && s.spares(chain) }

// errAltered says that the table is not in a state that adding to it could put right.
var errAltered = errors.New("is missing or was altered")

// A patch is the way from what the kernel has to what is wanted.
type patch struct {
	addChains, deleteChains     []string
	addElements, deleteElements map[string][]Element
}

// A Difference says how a table differed from what was wanted of it.
type Difference struct {
	// Lacked says that something was missing or altered, and Extra that there was more.
	Lacked, Extra bool
}

func (p patch) difference() Difference {
	return Difference{Lacked: len(p.addChains)+len(p.addElements) > 0, Extra: len(p.deleteChains)+len(p.deleteElements) > 0}
}

// Add adds a part's chains and elements, at a cost that does not grow with the
// table. If it fails, as it does when there is no table, Replace is the cure.
func (s Shared) Add(part Ruleset) error {
	p := patch{addElements: elementsOf(part)}
	err := s.conn.Do(func(conn *nftables.Conn) (err error) {
		p.addChains, err = s.missingChains(conn, part)
		return err
	})
	if err != nil {
		return err
	}
	return s.conn.transact(s.id, func(tx *transaction) { tx.patch(part, p) })
}

// Holds fails unless the table has all of a part.
func (s Shared) Holds(part Ruleset) error {
	p, err := s.compare(part)
	if err == nil && p.difference().Lacked {
		err = fmt.Errorf("nftables table %s lacks some of its chains or elements", s.id)
	}
	return err
}

// Replace makes the table hold just the ruleset, or deletes it if that has no chain.
func (s Shared) Replace(want Ruleset) (Difference, error) {
	exists, err := s.conn.Exists(s.id)
	switch {
	case err != nil:
		return Difference{}, err
	case len(want.Chains) == 0:
		return Difference{Extra: exists}, s.conn.Delete(s.id)
	case exists:
		// A table that cannot be read or patched is made anew.
		p, err := s.compare(want)
		if err == nil && p.difference() != (Difference{}) {
			err = s.conn.transact(s.id, func(tx *transaction) { tx.patch(want, p) })
		}
		if err == nil {
			return p.difference(), nil
		}
	}
	return Difference{Lacked: true}, s.conn.transact(s.id, func(tx *transaction) {
		if exists {
			tx.deleteTable()
		}
		tx.addTable()
		for name, set := range want.Sets {
			tx.addSet(name, set)
		}
		tx.patch(want, patch{addChains: slices.Sorted(maps.Keys(want.Chains)), addElements: elementsOf(want)})
	})
}

func elementsOf(r Ruleset) map[string][]Element {
	elements := map[string][]Element{}
	for name, set := range r.Sets {
		if len(set.Elements) > 0 {
			elements[name] = set.Elements
		}
	}
	return elements
}

// fingerprint goes in a rule's comment, since the kernel does not return a rule as it was given.
func (r Rule) fingerprint() string {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(r.String())) // A hash takes anything.
	return strconv.FormatUint(uint64(hash.Sum32()), 36)
}

// missingChains lists the chains without a hook that have no rules yet.
func (s Shared) missingChains(conn *nftables.Conn, want Ruleset) (missing []string, err error) {
	for name, chain := range want.Chains {
		found, err := conn.GetRules(s.id.table(), &nftables.Chain{Name: name})
		if err != nil {
			return nil, err
		}
		same := slices.EqualFunc(found, chain.Rules, func(found *nftables.Rule, rule Rule) bool {
			comment, _ := userdata.GetString(found.UserData, userdata.TypeComment)
			return comment == rule.fingerprint()
		})
		if len(found) == 0 && chain.Hook == (Hook{}) {
			missing = append(missing, name)
		} else if !same {
			return nil, fmt.Errorf("chain %s of nftables table %s %w", name, s.id, errAltered)
		}
	}
	return missing, nil
}

// extraChains lists the chains that are not wanted.
func (s Shared) extraChains(conn *nftables.Conn, want Ruleset) (extra []string, err error) {
	table, err := conn.ListTableOfFamily(s.id.Name, s.id.table().Family)
	if err != nil || table.Flags != 0 {
		return nil, fmt.Errorf("nftables table %s %w", s.id, errAltered)
	}
	chains, err := conn.ListChainsOfTableFamily(table.Family)
	for _, found := range chains {
		chain, wanted := want.Chains[found.Name]
		switch {
		case found.Table.Name != s.id.Name:
		case !wanted && s.spared(found.Name):
		case !wanted:
			extra = append(extra, found.Name)
		case chain.Hook != hookOf(found) || found.Policy != nil && *found.Policy != nftables.ChainPolicyAccept:
			return nil, fmt.Errorf("chain %s of nftables table %s %w", found.Name, s.id, errAltered)
		}
	}
	return extra, err
}

func (s Shared) compare(want Ruleset) (patch, error) {
	p := patch{addElements: map[string][]Element{}, deleteElements: map[string][]Element{}}
	err := s.conn.Do(func(conn *nftables.Conn) (err error) {
		if p.deleteChains, err = s.extraChains(conn, want); err != nil {
			return err
		}
		if p.addChains, err = s.missingChains(conn, want); err != nil {
			return err
		}
		for name, set := range want.Sets {
			found, err := conn.GetSetElements(&nftables.Set{Table: s.id.table(), Name: name})
			if err != nil {
				return err
			}
			p.compareSet(name, set, found, s.spared)
		}
		return nil
	})
	return p, err
}

func (p patch) compareSet(name string, want Set, found []nftables.SetElement, spared func(chain string) bool) {
	chains := make(map[Value]string, len(found))
	for _, element := range found {
		chains[Bytes(element.Key...)] = string(event{attributes: element.Val}.text(unix.NFTA_VERDICT_CHAIN))
	}
	for _, element := range want.Elements {
		chain, present := chains[element.key]
		delete(chains, element.key)
		if present && chain == element.verdict.chain {
			continue
		}
		p.addElements[name] = append(p.addElements[name], element)
		if present {
			p.deleteElements[name] = append(p.deleteElements[name], Element{key: element.key})
		}
	}
	for key, chain := range chains {
		if !spared(chain) {
			p.deleteElements[name] = append(p.deleteElements[name], Element{key: key})
		}
	}
}

func (tx *transaction) patch(want Ruleset, p patch) {
	for _, name := range p.addChains {
		tx.addChain(name, want.Chains[name].Hook)
	}
	for _, name := range p.addChains {
		for _, rule := range want.Chains[name].Rules {
			tx.addRule(name, rule, rule.fingerprint())
		}
	}
	for name, elements := range p.deleteElements {
		tx.deleteElements(name, plainElements(elements))
	}
	for name, elements := range p.addElements {
		tx.addElements(name, plainElements(elements))
	}
	for _, name := range p.deleteChains {
		tx.flushChain(name)
		tx.deleteChain(name)
	}
}

func plainElements(elements []Element) iter.Seq[nftables.SetElement] {
	encoded := make([]nftables.SetElement, len(elements))
	for i, element := range elements {
		encoded[i].Key = []byte(element.key.low)
		if element.verdict != (Verdict{}) {
			encoded[i].VerdictData = element.verdict.expr()
		}
	}
	return slices.Values(encoded)
}
