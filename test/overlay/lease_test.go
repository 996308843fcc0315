package overlay

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
)

func networkUnavailable(n *lab.Node) corev1.ConditionStatus {
	for _, condition := range n.Object().Status.Conditions {
		if condition.Type == corev1.NodeNetworkUnavailable {
			return condition.Status
		}
	}
	return ""
}

func waitNetworkAvailable(t *testing.T, n *lab.Node) {
	t.Helper()
	lab.Eventually(t, func() error {
		if status := networkUnavailable(n); status != corev1.ConditionFalse {
			return fmt.Errorf("NetworkUnavailable is %q", status)
		}
		return nil
	})
}

func TestLeaseIsPublishedInFlannelsFormats(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Options{Families: lab.DualStack}).AddNode()
	data := func(family lab.Family) string {
		return fmt.Sprintf(`{"VNI":1,"VtepMAC":"%s"}`, vxlanOf(t, n, devices[family]).HardwareAddr)
	}
	for name, value := range map[string]string{
		"kube-subnet-manager": "true",
		"backend-type":        "vxlan",
		"backend-data":        data(lab.IPv4),
		"backend-v6-data":     data(lab.IPv6),
		"public-ip":           "192.168.50.11",
		"public-ipv6":         "fd00:50::11",
	} {
		want(t, name, n.Annotation(name), value)
	}
	if diff := cmp.Diff(map[string]string{
		"FLANNEL_NETWORK":      "10.244.0.0/16",
		"FLANNEL_SUBNET":       "10.244.1.1/24",
		"FLANNEL_IPV6_NETWORK": "fd00:244::/48",
		"FLANNEL_IPV6_SUBNET":  "fd00:244:0:1::1/64",
		"FLANNEL_MTU":          "1430",
		"FLANNEL_IPMASQ":       "true",
	}, n.SubnetEnv()); diff != "" {
		t.Errorf("subnet.env (-want +got):\n%s", diff)
	}
	waitNetworkAvailable(t, n)
}

func TestNodeIsAliveButNotReadyUntilItHasASubnet(t *testing.T) {
	t.Parallel()
	n := lab.New(t).AddNode(lab.NodeOptions{PodCIDRs: []netip.Prefix{}, Stopped: true})
	n.Agent.Launch()
	lab.Eventually(t, func() error {
		body, err := n.Get(lab.HealthURL + "/readyz")
		if err == nil {
			t.Fatal("it is ready with no subnet")
		}
		if !strings.Contains(body, "podCIDR") {
			return err
		}
		return nil
	})
	if _, err := n.Get(lab.HealthURL + "/healthz"); err != nil {
		t.Error(err)
	}
	want(t, "NetworkUnavailable", networkUnavailable(n), "")
	want(t, "the number of variables in subnet.env", len(n.SubnetEnv()), 0)

	n.Patch(`{"spec": {"podCIDR": "10.244.9.0/24"}}`)
	n.Agent.WaitReady()
	waitNetworkAvailable(t, n)
	want(t, "the first pod's address", n.AddPod().IP(lab.IPv4).String(), "10.244.9.2")
}

func TestConditionIsLeftAloneWhenToldSo(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	quiet := c.AddNode(lab.NodeOptions{Flags: []string{"--set-node-network-unavailable=false"}})
	// A node that started later has got that far, so the first would have too.
	waitNetworkAvailable(t, c.AddNode())
	want(t, "NetworkUnavailable", networkUnavailable(quiet), "")
}

func TestHealthServerListensWhereItIsTold(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	open, local := c.AddNode(), c.AddNode(lab.NodeOptions{Flags: []string{"--healthz-ip=127.0.0.1"}})
	url := func(n *lab.Node) string { return fmt.Sprintf("http://%s:8081/healthz", n.IP(lab.IPv4)) }
	if _, err := c.Outside.Get(url(open)); err != nil {
		t.Error(err)
	}
	if _, err := c.Outside.Get(url(local)); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("from outside, a server on 127.0.0.1 gave: %v", err)
	}
}
