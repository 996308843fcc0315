package masquerade

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"

	"twill/internal/atomicfile"
	"twill/internal/flannel"
	"twill/internal/instance"
	"twill/internal/linux/xtables"
	"twill/internal/smallfile"
)

// customRules holds, for each flavour in which an operator has put rules into
// Flannel's chain, those that were last seen there.
//
// Whatever added them will add them again after a boot, and needs the chain for that.
// So in those flavours twill masquerades in Flannel's chain for good.
type customRules struct {
	path     string
	byFlavor map[string][]xtables.Rule
}

func loadCustomRules(stateDir string) (*customRules, error) {
	c := &customRules{path: filepath.Join(stateDir, "flannel-chain.json")}
	saved, _, err := smallfile.ReadJSON[map[string][]xtables.Rule](c.path)
	if c.byFlavor = saved; saved == nil {
		c.byFlavor = map[string][]xtables.Rule{}
	}
	return c, err
}

func (c *customRules) usedIn(flavor xtables.Flavor) bool {
	_, used := c.byFlavor[flavor.String()]
	return used
}

// note records what an operator has in Flannel's chain now.
func (c *customRules) note(t natTable) error {
	added, key := t.addedByOperator(), t.program.String()
	if slices.EqualFunc(added, c.byFlavor[key], slices.Equal) {
		return nil
	}
	c.byFlavor[key] = added
	text, err := json.Marshal(c.byFlavor)
	if err != nil {
		return err
	}
	return atomicfile.Write(c.path, text, 0o600)
}

// restore puts the rules back into the chain, which Flannel flushes as it starts.
func (c *customRules) restore(program *xtables.Program) error {
	for _, rule := range slices.Backward(c.byFlavor[program.String()]) {
		if err := program.InsertUnique("nat", flannel.MasqueradeChain, 1, rule...); err != nil {
			return fmt.Errorf("put %q back into %s: %w", rule, flannel.MasqueradeChain, err)
		}
	}
	return nil
}

// readChains reads the chains of one flavour in which twill may masquerade: its own, and Flannel's.
func readChains(program *xtables.Program) (own, flannels natTable, err error) {
	postrouting, err := program.Read("nat", "POSTROUTING")
	if err != nil {
		return own, flannels, err
	}
	if own, err = readNAT(program, postrouting.Rules, instance.Name(ownChain)); err != nil {
		return own, flannels, err
	}
	flannels, err = readNAT(program, postrouting.Rules, flannel.MasqueradeChain)
	return own, flannels, err
}
