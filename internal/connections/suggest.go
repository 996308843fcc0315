package connections

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	dnsNamespace, dnsLabel, dnsName, dnsPort = "kube-system", "k8s-app", "kube-dns", 53

	basePolicy = "default-deny"
)

type port struct {
	number   uint16
	protocol string
}

func (p port) String() string {
	if p.protocol == "TCP" {
		return fmt.Sprintf("{port: %d}", p.number)
	}
	return fmt.Sprintf("{port: %d, protocol: %s}", p.number, p.protocol)
}

// A draft is the policy of the workloads that have one selector.
type draft struct {
	name string
	// ingress and egress hold each peer's ports, by the peer's YAML.
	ingress, egress map[string]map[port]bool
}

type suggestion struct {
	namespace string
	// drafts is by the YAML of the selector.
	drafts   map[string]*draft
	warnings map[string]bool
}

// Suggest writes NetworkPolicies that allow the connections of a namespace that
// got through, and DNS, and nothing else. The pods must have their selectors.
func Suggest(w io.Writer, namespace string, r Report) error {
	s := suggestion{namespace: namespace, drafts: map[string]*draft{}, warnings: map[string]bool{}}
	for _, note := range r.Notes {
		s.warnings[note] = true
	}
	for i := range r.Connections {
		s.allow(&r.Connections[i])
	}
	if len(s.drafts) == 0 {
		return fmt.Errorf("no pod of the namespace %q had a connection that needs a rule; use the application while twill watches", namespace)
	}

	var text bytes.Buffer
	fmt.Fprintf(&text, "# From the connections seen on %s. Once applied, these deny all others in the namespace.\n", printable(describeNodes(r.Nodes)))
	for _, warning := range slices.Sorted(maps.Keys(s.warnings)) {
		fmt.Fprintf(&text, "# Warning: %s.\n", printable(warning))
	}
	// The policies that allow come first, so that applying them breaks nothing on the way.
	taken := map[string]bool{basePolicy: true}
	for _, selector := range slices.SortedFunc(maps.Keys(s.drafts), func(a, b string) int {
		return cmp.Or(cmp.Compare(s.drafts[a].name, s.drafts[b].name), cmp.Compare(a, b))
	}) {
		d := s.drafts[selector]
		name := d.name
		for n := 2; taken[name]; n++ {
			name = fmt.Sprint(d.name, "-", n)
		}
		taken[name] = true
		s.write(&text, name, selector, d)
	}
	dns := s.peer(End{Kind: Pod, Namespace: dnsNamespace, Selector: map[string]string{dnsLabel: dnsName}})
	s.write(&text, basePolicy, "{}", &draft{
		ingress: map[string]map[port]bool{},
		egress:  map[string]map[port]bool{dns: {{dnsPort, "TCP"}: true, {dnsPort, "UDP"}: true}},
	})
	_, err := text.WriteTo(w)
	return err
}

func describeNodes(nodes []string) string {
	if len(nodes) == 1 {
		return "the node " + nodes[0]
	}
	return fmt.Sprint(len(nodes), " nodes")
}

func (s *suggestion) allow(c *Connection) {
	from, to := c.Source, c.Destination
	isOwn := func(e End) bool { return e.Kind == Pod && e.Namespace == s.namespace }
	// A pod can always reach itself, and its node can always reach it.
	needsEgress := isOwn(from) && from.Address != to.Address &&
		(to.Namespace != dnsNamespace || to.Selector[dnsLabel] != dnsName || c.Port != dnsPort)
	needsIngress := isOwn(to) && from.Address != to.Address && (from.Kind != Node || from.Name != to.Node)
	if c.Verdict == Denied || !needsEgress && !needsIngress {
		return
	}
	if c.Port == 0 || !slices.Contains([]string{"TCP", "UDP", "SCTP"}, c.Protocol) {
		s.warnings[fmt.Sprintf("%s from %s to %s is left out, since only a rule for all ports can allow it", c.Protocol, describe(from), describe(to))] = true
		return
	}
	add := func(rules *map[string]map[port]bool, peer End) {
		if *rules == nil {
			*rules = map[string]map[port]bool{}
		}
		text := s.peer(peer)
		if (*rules)[text] == nil {
			(*rules)[text] = map[port]bool{}
		}
		(*rules)[text][port{c.Port, c.Protocol}] = true
	}
	if needsEgress {
		add(&s.draftOf(from).egress, to)
	}
	if needsIngress {
		add(&s.draftOf(to).ingress, from)
	}
	if needsIngress && from.Kind == Node {
		s.warnings[describe(to)+" admits only the nodes that were seen; if clients come through a node port or a load balancer, widen that to all"] = true
	}
}

func describe(e End) string {
	if e.Kind == Pod {
		return e.Workload + " in " + e.Namespace
	}
	return e.String()
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

func (s *suggestion) draftOf(e End) *draft {
	selector := s.selector(e)
	if s.drafts[selector] == nil {
		_, name, _ := strings.Cut(e.Workload, "/")
		name = notInNames.ReplaceAllString(strings.ToLower(name), "-")
		s.drafts[selector] = &draft{name: strings.Trim("allow-"+name[:min(len(name), 200)], "-")}
	}
	return s.drafts[selector]
}

func (s *suggestion) selector(e End) string {
	if e.Ambiguous {
		s.warnings[describe(e)+" has no labels of its own, so its rules also apply to other pods"] = true
	}
	if len(e.Selector) == 0 {
		return "{}"
	}
	var labels []string
	for _, key := range slices.Sorted(maps.Keys(e.Selector)) {
		labels = append(labels, scalar(key)+": "+scalar(e.Selector[key]))
	}
	return "{matchLabels: {" + strings.Join(labels, ", ") + "}}"
}

func (s *suggestion) peer(e End) string {
	switch {
	case e.Kind != Pod:
		text := "ipBlock: {cidr: " + scalar(netip.PrefixFrom(e.Address, e.Address.BitLen()).String()) + "}"
		if e.Name != "" {
			text += " # " + printable(string(e.Kind)+" "+e.Name)
		}
		return text
	case e.Namespace == s.namespace:
		return "podSelector: " + s.selector(e)
	}
	return "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: " + scalar(e.Namespace) + "}}\n      podSelector: " + s.selector(e)
}

var (
	plainScalar = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9._/-]*|[0-9.]+/32)$`)
	yamlWord    = regexp.MustCompile(`(?i)^(y|n|yes|no|on|off|true|false|null)$`)
)

// scalar quotes what YAML would not read as the same string.
func scalar(text string) string {
	if plainScalar.MatchString(text) && !yamlWord.MatchString(text) {
		return text
	}
	return strconv.QuoteToASCII(text)
}

func (s *suggestion) write(w io.Writer, name, selector string, d *draft) {
	var types []string
	if d.ingress != nil {
		types = append(types, "Ingress")
	}
	if d.egress != nil {
		types = append(types, "Egress")
	}
	fmt.Fprintf(w, "---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: %s, namespace: %s}\nspec:\n  podSelector: %s\n  policyTypes: [%s]\n",
		name, scalar(s.namespace), selector, strings.Join(types, ", "))
	writeRules(w, "ingress", "from", d.ingress)
	writeRules(w, "egress", "to", d.egress)
}

// writeRules gives the peers that have the same ports one rule.
func writeRules(w io.Writer, direction, preposition string, portsOf map[string]map[port]bool) {
	if len(portsOf) == 0 {
		return
	}
	peersOf := map[string][]string{}
	for _, peer := range slices.Sorted(maps.Keys(portsOf)) {
		var ports []string
		for _, p := range slices.SortedFunc(maps.Keys(portsOf[peer]), func(a, b port) int {
			return cmp.Or(cmp.Compare(a.number, b.number), cmp.Compare(a.protocol, b.protocol))
		}) {
			ports = append(ports, p.String())
		}
		list := strings.Join(ports, ", ")
		peersOf[list] = append(peersOf[list], peer)
	}
	fmt.Fprintf(w, "  %s:\n", direction)
	for _, ports := range slices.Sorted(maps.Keys(peersOf)) {
		fmt.Fprintf(w, "  - ports: [%s]\n    %s:\n    - %s\n", ports, preposition, strings.Join(peersOf[ports], "\n    - "))
	}
}
