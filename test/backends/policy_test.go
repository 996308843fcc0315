package backends

import (
	"errors"
	"net/netip"
	"strings"
	"time"

	"twill/internal/lab"
)

// The far pod may use the echo port, and only other pods the next one.
const policy = `
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: guard, namespace: default}
spec:
  podSelector: {matchLabels: {side: near}}
  ingress:
    - from: [{podSelector: {matchLabels: {side: far}}}]
      ports: [{port: 7}, {port: 7, protocol: UDP}]
    - from: [{podSelector: {matchLabels: {side: neither}}}]
      ports: [{port: 8}]
`

// holdsAPolicy leaves the policy in force, for the steps that follow.
func (p *pair) holdsAPolicy() {
	if p.cluster.Options.Etcd {
		return
	}
	p.Log("a NetworkPolicy across nodes")
	const guardedPort = lab.EchoPort + 1
	p.near.Serve(guardedPort)
	var guarded []netip.AddrPort
	for _, ip := range p.near.IPs {
		guarded = append(guarded, netip.AddrPortFrom(ip, guardedPort))
		p.far.WaitDial("tcp", guarded[len(guarded)-1])
	}

	p.cluster.API.Apply(policy)
	p.awaitPolicyStatus(func(status string) bool { return strings.Contains(status, "guard") })
	lab.Reach(p, p.far, p.near)
	for _, target := range guarded {
		if _, err := p.far.DialWithin(100*time.Millisecond, "tcp", target); err == nil {
			p.Errorf("%s is open to %s", target, p.far)
		}
	}
	// The count shows that those attempts were dropped, and not just slow.
	p.awaitPolicyStatus(func(status string) bool { return !strings.Contains(status, " 0 packets in") })
}

func (p *pair) awaitPolicyStatus(wanted func(string) bool) {
	lab.Eventually(p, func() error {
		status, err := p.near.Node.Twill("policy", "status")
		if err == nil && !wanted(status) {
			return errors.New("the policy's status is still:\n" + status)
		}
		return err
	})
}
