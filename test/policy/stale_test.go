package policy_test

import (
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/subsystem/policy/enforcer"
)

func TestTheStateIsStaleUntilAMissedChangeHolds(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, db, friend := s.nodes[0], s.addPod(0, asDB), s.addPod(0, asTrusted)
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, node)

	s.API.Cut()
	s.API.Kill()
	s.API.Start()
	s.setRole(friend, "former")
	s.waitState(enforcer.Stale, node)
	if metrics, _ := node.Get(lab.HealthURL + "/metrics"); !strings.Contains(metrics, "twill_policy_stale 1") {
		t.Errorf("the metrics do not say so:\n%s", metrics)
	}
	s.API.Restore()
	s.waitState(enforcer.Active, node)
	s.already(s.denied(friend, db))
}

// A server without etcd answers from its cache, which may lack a policy that another server has taken.
func TestRulesOutlastAServerThatHasLostEtcd(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, db, stranger := s.nodes[0], s.addPod(0, asDB), s.addPod(0)
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, node)
	node.Agent.Stop()
	s.deletePolicy("db")

	s.Etcd.Kill()
	node.Agent.Launch()
	node.Agent.WaitLog("policy watch")
	s.already(s.denied(stranger, db))
	s.waitState(enforcer.Starting, node)
	if saved, _ := node.ReadFile("/var/lib/twill/policy.json"); !strings.Contains(saved, `"policies":true`) {
		t.Errorf("the node has saved %s", saved)
	}

	s.Etcd.Start()
	s.waitState(enforcer.Idle, node)
	s.eventually(s.allowed(stranger, db))
}

func TestAPolicyComesBackWithARestoreOfEtcd(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	db, stranger := s.addPod(0, asDB), s.addPod(0)
	s.putPolicy("db", onlyTrustedReachDB)
	s.eventually(s.denied(stranger, db))
	restore := s.SnapshotEtcd()
	lab.Eventually(t, func() error { _, err := s.Kube.RESTClient().Get().AbsPath("/readyz").DoRaw(t.Context()); return err })
	s.setRole(stranger, "trusted")
	s.eventually(s.allowed(stranger, db))

	restore()
	s.API.Restore()
	s.eventually(s.denied(stranger, db))
	s.eventually(s.allowed(s.addPod(0, asTrusted), db))
}
