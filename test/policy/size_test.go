package policy_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/subsystem/policy"
)

func TestAPolicyPastTheLimitIsolatesOnlyItsPods(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, db, trusted, jailed := s.nodes[0], s.addPod(0, asDB), s.addPod(0, asTrusted), s.addPod(0, asJailed)
	s.putPolicy("db", onlyTrustedReachDB)
	// Each of its rules allows everything.
	s.putPolicy("huge", `{podSelector: {matchExpressions: [{key: role, operator: In, values: [db, jailed]}]}, ingress: [`+strings.Repeat("{},", policy.MaxEntries+1)+`]}`)
	lab.Eventually(t, func() error {
		events, err := s.Kube.CoreV1().Events("").List(t.Context(), metav1.ListOptions{FieldSelector: "source=twill"})
		if err == nil && !slices.ContainsFunc(events.Items, func(e corev1.Event) bool {
			return strings.Contains(e.Message, "policy default/huge: it has 50001 rules")
		}) {
			err = fmt.Errorf("no Event names the policy: %v", events.Items)
		}
		return err
	})
	s.already(s.denied(trusted, jailed), s.denied(jailed, db), s.allowed(trusted, db), s.allowed(jailed, trusted))
	if text, err := node.Get(lab.HealthURL + "/readyz"); err != nil {
		t.Errorf("a tenant made the node unready: %s", text)
	}

	s.putPolicy("huge", `{podSelector: {matchLabels: {role: jailed}}, ingress: [{}]}`)
	s.eventually(s.allowed(trusted, jailed))
	if text, _ := node.Exec(lab.Binary("twill"), "status"); strings.Contains(text, "default/huge") {
		t.Errorf("the problem outlasts its cause:\n%s", text)
	}
}
