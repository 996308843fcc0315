package bench

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"twill/internal/lab"
)

const domainPolicy = `
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: domains}
spec:
  tier: Admin
  priority: 1
  subject: {pods: {podSelector: {matchLabels: {role: selected}}}}
  egress: [{action: Accept, to: [{domainNames: ["*.example.com"]}]}]
`

// BenchmarkDomainNames times queries over UDP from a pod that a rule with
// domainNames selects, less those from a pod that none does.
func BenchmarkDomainNames(b *testing.B) {
	c := lab.New(b, lab.Options{Flags: []string{"--network-policy=enforce", "--cluster-dns=10.244.1.2"}})
	node := c.AddNode()
	resolver := node.AddPod()
	resolver.ServeDNS(func(question dnsmessage.Question) []dnsmessage.Resource {
		var n uint16
		_, _ = fmt.Sscanf(question.Name.String(), "h%d.", &n) // Any other name gets address 0.
		return []dnsmessage.Resource{lab.AddressRecord(question.Name.String(), netip.AddrFrom4([4]byte{198, 18, byte(n >> 8), byte(n)}), 300)}
	}, resolver.IPs...)
	selected, other := node.AddPod(lab.PodOptions{Labels: map[string]string{"role": "selected"}}), node.AddPod()
	c.API.DefineClusterPolicies()
	c.API.Apply(domainPolicy)
	lab.Eventually(b, func() error {
		if _, err := selected.LookUp("udp", resolver.IPs[0], "h0.example.com.", lab.IPv4); err != nil {
			return err
		}
		_, err := node.Exec("sh", "-c", "nft list set inet twill-policy resolved-v4 | grep expires")
		return err
	})

	median := func(pod *lab.Pod, name func() string) float64 {
		times := make([]float64, 200)
		for i := range times {
			conn, err := pod.DialContext(b.Context(), "udp", netip.AddrPortFrom(resolver.IPs[0], lab.DNSPort).String())
			stopOn(b, err)
			stopOn(b, conn.SetDeadline(time.Now().Add(lab.Patience)))
			times[i] = 1000 * Millis(func() { _, err = lab.LookUpOn(conn, name(), lab.IPv4) })
			stopOn(b, errors.Join(err, conn.Close()))
		}
		return Median(times)
	}
	last := 0
	known := func() string { return "h0.example.com." }
	fresh := func() string { last++; return fmt.Sprintf("h%d.example.com.", last) }
	results := Compare(b, 15, Subject{Twill, func() Sample {
		plain := median(other, known)
		return Sample{
			"a query from a pod that is not selected": plain,
			"added for a known address":               median(selected, known) - plain,
			"added for a new address":                 median(selected, fresh) - plain,
		}
	}})
	results.Report("a query from a pod that is not selected", "µs")
	results.Report("added for a known address", "µs", Under(200))
	results.Report("added for a new address", "µs", Under(200))
}
