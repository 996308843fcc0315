package cni_test

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
)

func TestFullStateFolderIsOneProblem(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	n := c.AddNode()
	n.Agent.Stop()
	n.Sh("mount -t tmpfs -o nr_blocks=1 tmpfs /var/lib/twill; echo full >/var/lib/twill/other")
	n.Agent.Launch()
	lab.Eventually(t, func() error {
		events, err := c.Kube.CoreV1().Events("").List(t.Context(), metav1.ListOptions{})
		if err == nil && !strings.Contains(events.String(), "lease.json: no space left") {
			err = fmt.Errorf("no Event names the full disk in %v", events.Items)
		}
		return err
	})
	wantEqual(t, "the number of log lines", strings.Count(n.Agent.Log(), "lease.json"), 1)
}
