//go:build kernels

package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/vm"
)

// Debian's kernel has nftables' own queue expression, as most nodes do.
func TestDomainNamesOnDebiansKernel(t *testing.T) {
	if lab.Rerun(t, vm.Linux61) {
		return
	}
	s := newDNSSite(t, 1, lab.Options{})
	node, pod := s.nodes[0], s.addBuild(0)
	if listing := node.Sh("nft list table inet twill-dns"); !strings.Contains(listing, "queue flags bypass to 29815") {
		t.Errorf("the rules do not use the expression:\n%s", listing)
	}
	n := 1
	ask := func(allowed bool) {
		t.Helper()
		for _, protocol := range lab.Protocols {
			n++
			s.already(s.https(pod, lab.IPv4, n, false))
			s.lookUp(pod, protocol, s.resolver[0], fmt.Sprintf("c%d.packages.example.com.", 2*n), lab.IPv4)
			s.atOnce(s.https(pod, lab.IPv4, 2*n, allowed), s.https(pod, lab.IPv4, 2*n+1, false))
		}
		n += 100
	}
	ask(true)
	node.Agent.Stop()
	ask(false)
	node.Sh(`rules=$(nft list ruleset) && echo "flush ruleset; $rules" | nft -f -`)
	node.Agent.Start()
	ask(true)
}
