package policy_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/subsystem/policy/enforcer"
)

// isolated returns probes in both directions between a pod and each of the others.
func (s *site) isolated(pod *lab.Pod, others ...*lab.Pod) (probes []probe) {
	for _, other := range others {
		probes = slices.Concat(probes, s.denied(pod, other), s.denied(other, pod))
	}
	return append(probes, s.between(pod.Host, s.Outside, false)...)
}

func TestANewPodIsIsolatedUntilItHasAVerdict(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	home, near, far := s.nodes[0], s.addPod(0), s.addPod(1)
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, s.nodes...)

	unlisted := s.startPod(0, lab.PodOptions{})
	s.already(s.isolated(unlisted, near, far))
	lab.Reach(t, home, unlisted)
	unlisted.Publish()
	lab.Mesh(t, unlisted, near, far)

	home.Agent.Kill()
	first, second := s.addPod(0), s.addPod(0)
	s.already(s.isolated(first, near, far, second))
	lab.Reach(t, home, first)
	home.Agent.Start()
	lab.Mesh(t, first, second, far)

	// The pod's object is enough: its address need not have reached the API.
	early := home.NewPod()
	object := near.Object()
	object.ObjectMeta = metav1.ObjectMeta{Name: early.Name}
	_, err := s.Kube.CoreV1().Pods(metav1.NamespaceDefault).Create(t.Context(), object, metav1.CreateOptions{})
	s.must(err)
	s.must(early.Add())
	lab.Mesh(t, early, near, far)
}

func TestAReusedAddressInheritsNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	home, old := s.nodes[0], s.addPod(0, asTrusted)
	near, db, farDB := s.addPod(0), s.addPod(0, asDB), s.addPod(1, asDB)
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, s.nodes...)
	succeed := func(old *lab.Pod, options lab.PodOptions) *lab.Pod {
		t.Helper()
		lab.Reach(t, old, farDB)
		s.must(old.Del())
		s.rewind(0)
		next := s.startPod(0, options)
		if !slices.Equal(next.IPs, old.IPs) {
			t.Fatalf("the next pod has %v, not %v", next.IPs, old.IPs)
		}
		return next
	}
	forgotten := func(pod *lab.Pod) {
		t.Helper()
		for _, addr := range pod.IPs {
			lab.Eventually(t, func() error {
				if entries := home.Run("conntrack", "-L", "-s", addr.String(), "-p", "udp", "--dport", fmt.Sprint(lab.EchoPort)); strings.Contains(entries, "src=") {
					return fmt.Errorf("the last pod's connections remain:\n%s", entries)
				}
				return nil
			})
		}
	}

	// The API server still gives the address to the old, trusted pod.
	next := succeed(old, lab.PodOptions{})
	s.already(s.isolated(next, near, db, farDB))
	forgotten(old)
	old.Remove()
	next.Publish()
	s.eventually(s.allowed(next, near), s.denied(next, db), s.denied(next, farDB))

	s.setRole(next, "trusted")
	lab.Reach(t, next, db)
	home.Agent.Kill()
	last := succeed(next, lab.PodOptions{})
	s.already(s.isolated(last, near, db, farDB))
	next.Remove()
	last.Publish()
	home.Agent.Start()
	forgotten(next)
	s.eventually(s.allowed(last, near), s.allowed(near, last), s.denied(last, db), s.denied(last, farDB))
}

func TestAfterARebootWithoutTheAPIServer(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node := s.nodes[0]
	reboot := func() (first, second *lab.Pod) {
		t.Helper()
		node.Agent.Kill()
		s.API.Cut()
		node.Sh("nft flush ruleset; rm %s", lab.SubnetEnvPath)
		node.Agent.Launch()
		lab.Eventually(t, func() error { _, err := node.ReadFile(lab.SubnetEnvPath); return err })
		return s.addPod(0), s.addPod(0)
	}

	first, second := reboot()
	s.already(s.allowed(first, second))
	s.API.Restore()

	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, node)
	first, second = reboot()
	s.already(s.isolated(first, second))
	lab.Reach(t, node, first)
	s.API.Restore()
	lab.Mesh(t, first, second)
}

func TestOpenPodsOutlastAFlushAndARestartWithoutTheAPIServer(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, db, first, second, jailed := s.nodes[0], s.addPod(0, asDB), s.addPod(0), s.addPod(0), s.addPod(0)
	s.putPolicy("db", onlyTrustedReachDB)
	s.putPolicy("jail", jailedReachNothing)
	s.eventually(s.denied(first, db), s.allowed(jailed, first))
	s.setRole(jailed, "jailed")
	s.waitPod(jailed, func(p enforcer.PodStatus) bool { return len(p.Egress) > 0 })

	node.Agent.Kill()
	s.API.Cut()
	node.Sh("nft flush ruleset")
	node.Agent.Launch()
	s.waitState(enforcer.Closed, node)
	s.already(s.allowed(first, second), s.between(first.Host, s.Outside, true), s.isolated(db, first), s.isolated(jailed, first), s.isolated(s.addPod(0), first))
}

// forbid takes away the agents' right to list a resource.
func (s *site) forbid(group, resource string) (restore func()) {
	roles := s.Kube.RbacV1().ClusterRoles()
	role, err := roles.Get(s.t.Context(), "twill", metav1.GetOptions{})
	s.must(err)
	role.ResourceVersion = ""
	restore = func() {
		_, err := roles.Update(context.Background(), role, metav1.UpdateOptions{})
		s.must(err)
	}
	s.t.Cleanup(restore)
	narrow := role.DeepCopy()
	narrow.Rules = slices.DeleteFunc(narrow.Rules, func(rule rbacv1.PolicyRule) bool { return slices.Contains(rule.Resources, resource) })
	_, err = roles.Update(s.t.Context(), narrow, metav1.UpdateOptions{})
	s.must(err)
	lab.Eventually(s.t, func() error {
		review, err := s.Kube.AuthorizationV1().SubjectAccessReviews().Create(s.t.Context(), &authorizationv1.SubjectAccessReview{
			Spec: authorizationv1.SubjectAccessReviewSpec{
				User:               "system:serviceaccount:kube-flannel:flannel",
				ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: "list", Group: group, Resource: resource},
			},
		}, metav1.CreateOptions{})
		if err == nil && review.Status.Allowed {
			err = errors.New("the agent may still list " + resource)
		}
		return err
	})
	return restore
}

func TestAPodGetsNoVerdictAheadOfItsPolicy(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, stranger, friend := s.nodes[0], s.addPod(0), s.addPod(0, asTrusted)
	s.putPolicy("jail", jailedReachNothing)
	s.waitState(enforcer.Active, node)

	// Pods come back in sight after the outage, and policies don't.
	s.API.Cut()
	restore := s.forbid("networking.k8s.io", "networkpolicies")
	s.putPolicy("db", onlyTrustedReachDB)
	db := s.addPod(0, asDB)
	s.API.Restore()
	node.Agent.WaitLog("forbidden")
	s.already(s.isolated(db, stranger), s.allowed(stranger, friend))

	restore()
	s.already(s.denied(stranger, db), s.allowed(friend, db))
}

func TestANodeThatCannotApplyTheFirstPolicyIsNotReady(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, db, stranger := s.nodes[0], s.addPod(0, asDB), s.addPod(0)
	restore := s.forbid("", "pods")
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitUnready(node, "forbidden")
	restore()
	node.Agent.WaitReady()
	s.eventually(s.denied(stranger, db))
}

func TestPodsThatHaveNoRecord(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{Families: lab.DualStack})
	node := s.nodes[0]
	if lab.HasFlannel() {
		node.InstallPlugins(lab.Flannel)
	}
	db, friend, stranger := s.addPod(0, asDB), s.addPod(0, asTrusted), s.addPod(0)
	node.Sh("rm -rf /run/flannel/pods /var/lib/cni/results")
	node.Agent.Restart()
	stream := friend.Stream(db.Echo(lab.IPv4))

	s.putPolicy("db", onlyTrustedReachDB)
	s.eventually(s.denied(stranger, db), s.allowed(friend, db), s.allowed(db, stranger))

	// What a pod does to its own interface afterwards counts for nothing.
	stranger.Sh("ip addr add %s/32 dev eth0", friend.IP(lab.IPv4))
	late := s.addPod(0, asTrusted)
	s.eventually(s.allowed(late, db))
	s.waitPod(friend, func(p enforcer.PodStatus) bool { return p.Name == friend.Name && p.Waiting == "" })
	stranger.Sh("ip addr del %s/32 dev eth0", friend.IP(lab.IPv4))

	node.Agent.Restart()
	s.already(s.denied(stranger, db), s.allowed(friend, db), s.allowed(late, db))

	// A job that has ended still lists its address, and is nobody.
	job := s.addPod(0, asDB)
	s.must(job.Del())
	ended := job.Object()
	ended.Status.Phase = corev1.PodSucceeded
	_, err := s.Kube.CoreV1().Pods(ended.Namespace).UpdateStatus(t.Context(), ended, metav1.UpdateOptions{})
	s.must(err)
	s.rewind(0)
	heir := s.addPod(0)
	if !slices.Equal(heir.IPs, job.IPs) {
		t.Fatalf("the next pod has %v, not %v", heir.IPs, job.IPs)
	}
	s.eventually(s.allowed(heir, stranger), s.allowed(stranger, heir))
	if loss := stream.Stop(); loss.Lost > 0 {
		t.Errorf("an allowed stream lost %+v", loss)
	}
}
