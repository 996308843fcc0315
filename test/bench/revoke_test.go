package bench

import (
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
)

// BenchmarkRevocation times the last datagram, in either direction, of a busy
// connection between two nodes whose permission goes.
func BenchmarkRevocation(b *testing.B) {
	const (
		allowed = "a connection on the fast path stops"
		first   = "one from before the first policy stops"
		flushed = "one from while the rules were flushed stops"
	)
	c := sizeCluster{policyCluster: policyCluster{lab.New(b, lab.Options{Flags: []string{"--network-policy=enforce"}}), b}}
	nodes := c.AddNodes(2)
	server, client := nodes[0].AddPod(appPod(0, 0)), nodes[1].AddPod(appPod(0, 1))
	remove := func(name string) {
		stopOn(b, c.Kube.NetworkingV1().NetworkPolicies("ns-0").Delete(b.Context(), name, metav1.DeleteOptions{}))
	}
	// measure opens a connection, and returns the milliseconds from the start of revoke to its last datagram.
	measure := func(onFastPath bool, revoke func()) float64 {
		requests, replies := client.Converse(server.Host, lab.IPv4, 2*time.Millisecond)
		defer requests.Stop()
		defer replies.Stop()
		for deadline := time.Now().Add(lab.Patience); requests.Received.Load() < 5000 || replies.Received.Load() < 5000; time.Sleep(10 * time.Millisecond) {
			if time.Now().After(deadline) {
				b.Fatal("the connection does not work before the change")
			}
		}
		if onFastPath {
			nodes[0].WaitFastPath()
		}
		start := time.Now()
		revoke()
		last, count := time.Now(), int64(0)
		for ; time.Since(last) < 2*time.Second && time.Since(start) < lab.Patience; time.Sleep(time.Millisecond) {
			if now := requests.Received.Load() + replies.Received.Load(); now != count {
				last, count = time.Now(), now
			}
		}
		return last.Sub(start).Seconds() * 1000
	}
	results := Compare(b, 3, Subject{Twill, func() Sample {
		sample := Sample{first: measure(true, func() { c.create("closed") })}
		c.create("open", ingressRule{})
		sample[allowed] = measure(true, func() { remove("open") })

		// With no pod isolated there is no guard. The clock starts with the agent.
		c.API.Apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: unused, namespace: ns-0}, spec: {podSelector: {matchLabels: {app: none}}}}`)
		remove("closed")
		lab.Reach(b, client, server)
		nodes[0].Agent.Stop()
		nodes[0].Sh("nft flush ruleset")
		// Conntrack missed its start and may take either end for the client, so this denies both ways.
		c.API.Apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed, namespace: ns-0}, spec: {podSelector: {matchLabels: {app: app-0}}, policyTypes: [Ingress, Egress]}}`)
		sample[flushed] = measure(false, nodes[0].Agent.Launch)
		remove("closed")
		remove("unused")
		lab.Reach(b, client, server)
		return sample
	}})
	for _, figure := range []string{allowed, first, flushed} {
		results.Report(figure, "ms", Under(1000))
	}
}
