package policy_test

import (
	"testing"

	"twill/internal/lab"
	"twill/internal/subsystem/policy/enforcer"
)

// Releases of network-policy-api before v0.3 define only v1alpha2.
func TestADefinitionThatServesOnlyAnOlderVersion(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, db, jailed, stranger := s.nodes[0], s.addPod(0, asDB), s.addPod(0, asJailed), s.addPod(0)
	s.defineClusterPolicies()
	s.putClusterSpec("db", `{tier: Admin, priority: 1, subject: {pods: {podSelector: {matchLabels: {role: db}}}}, ingress: [{action: Deny, from: [{namespaces: {}}]}]}`)
	s.API.StopServingClusterPolicies()
	s.putPolicy("jail", jailedReachNothing)
	s.waitState(enforcer.Active, node)
	s.eventually(s.denied(stranger, db), s.denied(jailed, stranger))

	node.Agent.Restart()
	s.waitState(enforcer.Active, node)
	s.already(s.denied(stranger, db), s.denied(jailed, stranger))
}
