package xtables

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"twill/internal/lab/nfttest"
	"twill/internal/lab/sandbox"
	"twill/internal/linux/nft"
	"twill/subnet"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestCommentStaysText(t *testing.T) {
	t.Parallel()
	quote := strings.NewReplacer(`"`, `\"`, `\`, `\\`, `'`, `\'`)
	rapid.Check(t, func(t *rapid.T) {
		comment := strings.Join(rapid.SliceOf(rapid.SampledFrom([]string{"-j", "DROP", "!", " ", `"`, `\`, "'", "é"})).Draw(t, "comment"), "")
		rule := ParseChain([]string{`-A X ! -d 10.0.0.0/8 -m comment --comment "` + quote.Replace(comment) + `" -j ACCEPT`}).Rules[0]
		if rule.Comment() != comment || rule.Target() != "ACCEPT" || !slices.Equal(rule.Conditions(), []Option{{"-d", "10.0.0.0/8", true}}) {
			t.Fatalf("read %q", []string(rule))
		}
	})
}

func TestLegacyWatchSeesForwardAlone(t *testing.T) {
	t.Parallel()
	ns, conn := nfttest.Isolate(t)
	for _, family := range subnet.Families {
		flavor := Flavor{Family: family, Legacy: true}
		watch := flavor.Watch(conn, "filter", nft.Forward)
		watch.Changed()
		if err := watch.Poll(); err != nil || watch.Changed() {
			t.Fatalf("%s: an unused flavour changed: %v", flavor, err)
		}
		for _, step := range []struct {
			command        string
			changed, drops bool
		}{
			{"-N a", true, false},
			{"-N b", false, false},
			{"-A FORWARD -p tcp --dport 1 -j b", true, false},
			{"-A a -j DROP", false, false},
			{"-A INPUT -j a", false, false},
			{"-R FORWARD 1 -p tcp --dport 2 -j b", true, false},
			{"-R FORWARD 1 -p tcp --dport 2 -j b -c 5 500", false, false},
			{"-P FORWARD DROP", true, true},
			{"-F", true, true},
		} {
			ns.Sh("%s -w %s", flavor, step.command)
			if err := watch.Poll(); err != nil {
				t.Fatal(err)
			}
			if changed := watch.Changed(); changed != step.changed || watch.Drops() != step.drops {
				t.Errorf("%s %s: changed %t, drops %t", flavor, step.command, changed, watch.Drops())
			}
		}
	}
}
