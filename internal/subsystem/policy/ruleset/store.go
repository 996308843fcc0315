package ruleset

import (
	"crypto/sha256"
	"encoding/hex"
	"hash"
	"hash/crc32"
	"io"
	"slices"

	"go4.org/netipx"

	"twill/internal/linux/nft"
	"twill/subnet"
)

// A store keeps the chains and sets that are named after their content. They never
// change: new ones go in beside the old, pods are switched over, and the old go.
// So a packet meets one version of a pod's policies, whole.
type store struct {
	table   *nft.Table
	objects map[string]*object
	// added says that some have yet to be committed.
	added bool
	// sweeps numbers the calls of sweep.
	sweeps uint64
}

// An object is a chain or a set.
type object struct {
	name  string
	isSet bool
	uses  []*object
	// keptIn is the last sweep that found it in use.
	keptIn uint64
}

// A body is a row of rules, with the objects that they refer to.
type body struct {
	rules []nft.Rule
	uses  []*object
}

func (b *body) jump(chain *object) {
	b.rules, b.uses = append(b.rules, nft.Rule{nft.Jump(chain.name)}), append(b.uses, chain)
}

func (b *body) extend(other body) {
	b.rules, b.uses = append(b.rules, other.rules...), append(b.uses, other.uses...)
}

// A digest stands for content in a name. It is long enough that no tenant can find another's twin.
type digest struct{ hash.Hash }

func newDigest() digest { return digest{sha256.New()} }

func (d digest) add(text string) {
	_, _ = io.WriteString(d, text+"\n") // A hash takes anything.
}

func (d digest) String() string { return hex.EncodeToString(d.Sum(nil)[:12]) }

// runLength is the average length of the runs that a long chain is cut into.
const runLength = 32

// longChain is chain for rules that never return. It cuts many into runs, where the
// rules themselves say, so that a change to one rule rewrites only its run.
func (s *store) longChain(prefix string, content body) *object {
	if len(content.rules) <= runLength {
		return s.chain(prefix, content)
	}
	runs, sum, start := body{uses: content.uses}, newDigest(), 0
	for i, rule := range content.rules {
		text := rule.String()
		if sum.add(text); crc32.ChecksumIEEE([]byte(text))%runLength == 0 || i == len(content.rules)-1 {
			runs.jump(s.put(prefix+"/"+sum.String(), body{rules: slices.Clone(content.rules[start : i+1])}))
			sum, start = newDigest(), i+1
		}
	}
	return s.chain(prefix, runs)
}

// chainOrTarget is longChain, except that a single jump needs no chain of its own.
func (s *store) chainOrTarget(prefix string, content body) *object {
	if len(content.rules) == 1 && len(content.uses) == 1 {
		return content.uses[0]
	}
	return s.longChain(prefix, content)
}

// chain returns the chain with a body, which it adds if need be.
func (s *store) chain(prefix string, content body) *object {
	sum := newDigest()
	for _, rule := range content.rules {
		sum.add(rule.String())
	}
	return s.put(prefix+"/"+sum.String(), content)
}

func (s *store) put(name string, content body) *object {
	if s.objects[name] == nil {
		s.table.PutChain(name, nft.Chain{Rules: content.rules})
		s.objects[name], s.added = &object{name: name, uses: content.uses}, true
	}
	return s.objects[name]
}

// ranges returns the set with some ranges of addresses, which it adds if need be.
func (s *store) ranges(family subnet.Family, ranges []netipx.IPRange) *object {
	sum := newDigest()
	for _, r := range ranges {
		sum.add(r.String())
	}
	return s.set(inFamily("blocks", family)+"/"+sum.String(), func() nft.Set {
		elements := make([]nft.Element, len(ranges))
		for i, r := range ranges {
			elements[i] = nft.Key(rangeValue(r))
		}
		return nft.Set{Key: nft.Dest(family), Interval: true, Elements: elements}
	})
}

// set returns the set of a name, which it adds if need be.
func (s *store) set(name string, declare func() nft.Set) *object {
	if s.objects[name] == nil {
		s.table.PutSet(name, declare())
		s.objects[name], s.added = &object{name: name, isSet: true}, true
	}
	return s.objects[name]
}

func rangeValue(r netipx.IPRange) nft.Value { return nft.Range(nft.Addr(r.From()), nft.Addr(r.To())) }

// keep saves some objects, and all that they use, from the next sweep.
func (s *store) keep(objects ...*object) {
	for _, o := range objects {
		if o.keptIn <= s.sweeps {
			o.keptIn = s.sweeps + 1
			s.keep(o.uses...)
		}
	}
}

// sweep deletes what was not kept since the last one.
func (s *store) sweep() {
	s.sweeps++
	for name, o := range s.objects {
		switch {
		case o.keptIn == s.sweeps:
			continue
		case o.isSet:
			s.table.DeleteSet(name)
		default:
			s.table.DeleteChain(name)
		}
		delete(s.objects, name)
	}
}
