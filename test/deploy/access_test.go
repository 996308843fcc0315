package deploy

import (
	"fmt"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"twill/internal/lab"
)

// asAgent returns a client with the token that a kubelet would give the agent
// on a node. With no node, the token is bound to nothing.
func asAgent(t *testing.T, c *lab.Cluster, node string) *kubernetes.Clientset {
	t.Helper()
	request := new(authenticationv1.TokenRequest)
	if node != "" {
		pod, err := c.Kube.CoreV1().Pods(namespace).Create(t.Context(), &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{GenerateName: "agent-"},
			Spec:       corev1.PodSpec{NodeName: node, ServiceAccountName: "flannel", Containers: []corev1.Container{{Name: "agent", Image: "twill"}}},
		}, metav1.CreateOptions{})
		must(t, err)
		request.Spec.BoundObjectRef = &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name}
	}
	request, err := c.Kube.CoreV1().ServiceAccounts(namespace).CreateToken(t.Context(), "flannel", request, metav1.CreateOptions{})
	must(t, err)
	config := rest.CopyConfig(c.API.Config)
	config.BearerToken = request.Status.Token
	client, err := kubernetes.NewForConfig(config)
	must(t, err)
	return client
}

// patchStatus tries a patch as a dry run, so that each starts from the same Node.
func patchStatus(t *testing.T, client *kubernetes.Clientset, node, patch string) error {
	_, err := client.CoreV1().Nodes().Patch(t.Context(), node, types.StrategicMergePatchType, []byte(patch),
		metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}, "status")
	return err
}

// refused returns nil if err is the admission policy's, and gives the reason.
func refused(err error, reason string) error {
	if apierrors.IsForbidden(err) && strings.Contains(err.Error(), "twill-own-lease") && strings.Contains(err.Error(), reason) {
		return nil
	}
	return fmt.Errorf("got %q, want a refusal that says %q", fmt.Sprint(err), reason)
}

func annotate(key, value string) string {
	return fmt.Sprintf(`{"metadata": {"annotations": {%q: %s}}}`, key, value)
}

func TestAgentMayChangeOnlyItsOwnLease(t *testing.T) {
	t.Parallel()
	const prefix = "flannel.alpha.coreos.com/"
	c := lab.New(t)
	for _, name := range []string{"own", "other"} {
		_, err := c.Kube.CoreV1().Nodes().Create(t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{
				Name: name, Labels: map[string]string{"zone": "a"},
				Annotations: map[string]string{"owner": "someone", prefix + "backend-type": "vxlan"},
			},
			Status: corev1.NodeStatus{
				Addresses:  []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}},
				Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
			},
		}, metav1.CreateOptions{})
		must(t, err)
	}
	agent, publish := asAgent(t, c, "own"), annotate(prefix+"public-ip", `"192.0.2.1"`)

	// The server takes a moment to load a policy.
	lab.Eventually(t, func() error { return refused(patchStatus(t, agent, "other", publish), "only the Node that") })
	must(t, refused(patchStatus(t, asAgent(t, c, ""), "own", publish), "only the Node that"))

	for _, patch := range []string{
		publish,
		annotate(prefix+"backend-type", `"wireguard"`),
		annotate(prefix+"backend-type", "null"),
		`{"metadata": {"annotations": {"example.com/net-kube-subnet-manager": "true", "example.com/net-public-ip": "192.0.2.1"}}}`,
		`{"status": {"conditions": [{"type": "NetworkUnavailable", "status": "False"}]}}`,
	} {
		if err := patchStatus(t, agent, "own", patch); err != nil {
			t.Errorf("%s: %v", patch, err)
		}
	}
	for reason, patches := range map[string][]string{
		"only the annotations of its lease": {
			annotate("new", `"x"`), annotate("owner", `"x"`), annotate("owner", "null"),
			annotate(prefix+"public-ip-overwrite", `"192.0.2.9"`), annotate("example.com/public-ip", `"192.0.2.9"`),
			`{"metadata": {"annotations": {"` + prefix + `node-kube-subnet-manager": "true", "` + prefix + `node-public-ip": "192.0.2.9"}}}`,
			`{"metadata": {"annotations": {"example.com/kube-subnet-manager": "true", "example.com/other": "x"}}}`,
			`{"metadata": {"annotations": null}}`,
		},
		"only the NetworkUnavailable condition": {
			`{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`,
			`{"status": {"conditions": null}}`,
		},
		"only its annotations and its condition": {
			`{"metadata": {"labels": {"zone": "b"}}}`,
			`{"metadata": {"labels": null}}`,
			`{"metadata": {"finalizers": ["example.com/hold"]}}`,
			`{"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.9"}]}}`,
			`{"status": {"addresses": null}}`,
			`{"status": {"capacity": {"cpu": "1"}}}`,
		},
	} {
		for _, patch := range patches {
			if err := refused(patchStatus(t, agent, "own", patch), reason); err != nil {
				t.Errorf("%s: %v", patch, err)
			}
		}
	}
	must(t, patchStatus(t, c.Kube, "other", annotate("new", `"x"`))) // Others are not bound by it.
}

func TestAgentHasNoSpareRights(t *testing.T) {
	t.Parallel()
	agent := asAgent(t, lab.New(t), "")
	for request, want := range map[authorizationv1.ResourceAttributes]bool{
		{Verb: "get", Resource: "configmaps", Namespace: "kube-system", Name: "kubeadm-config"}: true,
		{Verb: "get", Resource: "configmaps", Namespace: "kube-system", Name: "coredns"}:        false,
		{Verb: "get", Resource: "secrets", Namespace: namespace}:                                false,
		{Verb: "get", Resource: "nodes", Subresource: "proxy"}:                                  false,
		{Verb: "patch", Resource: "nodes"}:                                                      false,
		{Verb: "patch", Resource: "pods"}:                                                       false,
	} {
		lab.Eventually(t, func() error {
			review := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &request}}
			review, err := agent.AuthorizationV1().SelfSubjectAccessReviews().Create(t.Context(), review, metav1.CreateOptions{})
			if err == nil && review.Status.Allowed != want {
				err = fmt.Errorf("%+v is allowed: %t, want %t", request, review.Status.Allowed, want)
			}
			return err
		})
	}
}
