package flannel

import (
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"twill/internal/atomicfile"
	"twill/internal/linux/xtables"
	"twill/internal/smallfile"
)

// CustomRules holds, for each flavour in which an operator has put rules into one of
// Flannel's chains, those that were last seen there. It is safe for concurrent use.
//
// Whatever added them will add them again after a boot, and needs the chain for that.
// So in those flavours twill's own rules go into Flannel's chain for good.
type CustomRules struct {
	// Path is where they are recorded.
	Path         string
	table, chain string

	mu       sync.Mutex
	byFlavor map[string]customChain
}

// A customChain has an operator's rules on each side of those that masquerade or accept.
type customChain struct{ Ahead, Behind []xtables.Rule }

// LoadCustomRules reads the record of one chain. With an error it returns an empty one.
func LoadCustomRules(stateDir, table, chain string) (*CustomRules, error) {
	c := &CustomRules{Path: filepath.Join(stateDir, strings.ToLower(chain)+".json"), table: table, chain: chain, byFlavor: map[string]customChain{}}
	saved, _, err := smallfile.ReadJSON[map[string]customChain](c.Path)
	if maps.Copy(c.byFlavor, saved); err != nil {
		return c, fmt.Errorf("cannot tell whether this node needs the chain %s: %w", chain, err)
	}
	return c, nil
}

// UsedIn reports whether an operator has ever had rules in one flavour's chain.
func (c *CustomRules) UsedIn(flavor xtables.Flavor) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, used := c.byFlavor[flavor.String()]
	return used
}

func isTwills(rule xtables.Rule) bool { return strings.HasPrefix(rule.Comment(), "twill") }

// IsCustom reports whether neither Flannel nor an agent wrote a rule in their chains.
func IsCustom(rule xtables.Rule) bool { return !IsMarked(rule) && !isTwills(rule) }

// Note records an operator's among the rules that the chain has now.
func (c *CustomRules) Note(flavor xtables.Flavor, rules []xtables.Rule) error {
	var found customChain
	side := &found.Ahead
	for _, rule := range rules {
		if IsCustom(rule) {
			*side = append(*side, rule)
		} else if rule.Target() != "RETURN" {
			side = &found.Behind
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.byFlavor[flavor.String()]
	if slices.EqualFunc(found.Ahead, known.Ahead, slices.Equal) && slices.EqualFunc(found.Behind, known.Behind, slices.Equal) {
		return nil
	}
	next := maps.Clone(c.byFlavor)
	next[flavor.String()] = found
	text, _ := json.Marshal(next) // Strings always marshal.
	if err := atomicfile.Write(c.Path, text, 0o600); err != nil {
		return err
	}
	c.byFlavor = next
	return nil
}

// Restore puts the rules back into the chain, which Flannel flushes as it starts.
func (c *CustomRules) Restore(program *xtables.Program) error {
	c.mu.Lock()
	known := c.byFlavor[program.String()]
	c.mu.Unlock()
	for _, rule := range slices.Backward(known.Ahead) {
		if err := program.InsertUnique(c.table, c.chain, 1, rule...); err != nil {
			return fmt.Errorf("put %q back into %s: %w", rule, c.chain, err)
		}
	}
	for _, rule := range known.Behind {
		if err := program.AppendUnique(c.table, c.chain, rule...); err != nil {
			return fmt.Errorf("put %q back into %s: %w", rule, c.chain, err)
		}
	}
	return nil
}
