package backends

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"twill/internal/control"
	"twill/internal/lab"
	"twill/internal/subsystem/policy/enforcer"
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
	lab.Eventually(p, func() error {
		if status := p.nearPolicy(); len(status.Ingress) == 0 {
			return fmt.Errorf("no policy holds for the pod yet: %+v", status)
		}
		return nil
	})
	lab.Reach(p, p.far, p.near)
	for _, target := range guarded {
		// The count shows that an attempt was dropped, and not just slow.
		before := p.nearPolicy().Drops.Ingress
		lab.Eventually(p, func() error {
			if _, err := p.far.DialWithin(100*time.Millisecond, "tcp", target); err == nil {
				p.Fatalf("%s is open to %s", target, p.far)
			}
			if p.nearPolicy().Drops.Ingress == before {
				return fmt.Errorf("no packet for %s was dropped", target)
			}
			return nil
		})
	}
}

// ask does what one of twill's commands would, without starting a process.
func ask[Answer any](ctx context.Context, node *lab.Node, endpoint string, answer *Answer) error {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return node.DialContext(ctx, "unix", control.SocketPath())
	}
	client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://agent"+endpoint, strings.NewReader("{}"))
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	return json.NewDecoder(response.Body).Decode(answer)
}

func (p *pair) nearPolicy() enforcer.PodStatus {
	var status enforcer.Status
	p.check(ask(p.Context(), p.near.Node, string(enforcer.StatusEndpoint), &status))
	if len(status.Pods) == 0 {
		return enforcer.PodStatus{}
	}
	return status.Pods[0]
}
