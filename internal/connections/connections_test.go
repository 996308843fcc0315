package connections

import (
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"
)

func pod(workload string, number byte, node string) End {
	return End{
		Kind: Pod, Address: netip.AddrFrom4([4]byte{10, 244, 1, number}), Namespace: "shop", Name: fmt.Sprint("pod", number),
		Workload: "Deployment/" + workload, Node: node, Selector: map[string]string{"app": workload},
	}
}

func tcp(from, to End, port uint16, verdict Verdict, count uint64) Connection {
	return Connection{Source: from, Destination: to, Protocol: "TCP", Port: port, Verdict: verdict, Count: count}
}

func TestAConnectionThatTwoNodesSawCountsOnce(t *testing.T) {
	web, db := pod("web", 2, "a"), pod("db", 3, "b")
	throughService := tcp(web, db, 5432, Allowed, 5)
	throughService.Service = "shop/db:5432"
	client := Report{Nodes: []string{"a"}, Connections: []Connection{throughService, tcp(web, db, 5432, Allowed, 2), tcp(web, db, 80, Allowed, 1)}}
	server := Report{Nodes: []string{"b"}, Connections: []Connection{tcp(web, db, 5432, Allowed, 7), tcp(web, db, 80, Allowed, 1), tcp(web, db, 22, Denied, 3)}}

	var got []string
	for _, c := range Merge(server, client).Connections {
		got = append(got, fmt.Sprint(c.Verdict, " ", c.Port, " ", c.Service, " ", c.Count))
	}
	if want := []string{"denied 22  3", "allowed 80  1", "allowed 5432  2", "allowed 5432 shop/db:5432 5"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOneSourceCannotFillATable(t *testing.T) {
	var table Table
	scanner, quiet, db := pod("scanner", 2, "a"), pod("quiet", 3, "a"), pod("db", 4, "a")
	for port := range uint16(30000) {
		table.Add(Report{Connections: []Connection{tcp(scanner, db, port+1, Allowed, 1)}})
	}
	table.Add(Report{Connections: []Connection{tcp(quiet, db, 1, Denied, 1), tcp(quiet, db, 1, Denied, 2)}})
	if r := table.Report(); len(r.Connections) != 20001 || r.Connections[0].Count != 3 || len(r.Notes) != 1 {
		t.Errorf("%d rows, the first %+v, notes %q", len(r.Connections), r.Connections[0], r.Notes)
	}
}

// anyReport draws connections, cycles included, among workloads with any names.
func anyReport(t *rapid.T) Report {
	names := rapid.SliceOfN(rapid.OneOf(rapid.String(), rapid.SampledFrom([]string{"no", "1", "a: b", "<b>", "x\n---", "default-deny"})), 1, 6).Draw(t, "names")
	end := rapid.Custom(func(t *rapid.T) End {
		i := rapid.IntRange(0, len(names)).Draw(t, "end")
		if i == len(names) {
			return End{Kind: Address, Address: netip.MustParseAddr("2001:db8::1"), Name: names[0]}
		}
		return pod(strings.ToValidUTF8(names[i], ""), byte(i), "a")
	})
	r := Report{Nodes: []string{"a"}, Notes: names[:1]}
	for range rapid.IntRange(0, 20).Draw(t, "connections") {
		r.Connections = append(r.Connections, tcp(end.Draw(t, "from"), end.Draw(t, "to"), rapid.Uint16Range(1, 4).Draw(t, "port"),
			rapid.SampledFrom([]Verdict{Allowed, Denied, Audited}).Draw(t, "verdict"), 1))
	}
	return r
}

func TestAnyGraphIsWellFormed(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var svg strings.Builder
		if err := WriteGraph(&svg, anyReport(t), false); err != nil {
			t.Fatal(err)
		}
		for decoder := xml.NewDecoder(strings.NewReader(svg.String())); ; {
			token, err := decoder.Token()
			if errors.Is(err, io.EOF) {
				return
			}
			element, isElement := token.(xml.StartElement)
			if err != nil || isElement && (!slices.Contains([]string{"svg", "g", "rect", "path", "text", "title"}, element.Name.Local) ||
				slices.ContainsFunc(element.Attr, func(a xml.Attr) bool { return strings.Contains(a.Value, "%!") || strings.Contains(a.Value, "NaN") })) {
				t.Fatalf("%v at %v in:\n%s", err, token, svg.String())
			}
		}
	})
}

func TestAGraphDrawsTheApplicationAndEveryDenialButNoHubsArrows(t *testing.T) {
	dns, front := pod("dns", 100, "a"), pod("front", 101, "a")
	dns.Namespace = "kube-system"
	r := Report{Connections: []Connection{tcp(front, dns, 9153, Denied, 1)}}
	for i := range byte(8) {
		service, node := pod(fmt.Sprint("service", i), i, "a"), End{Kind: Node, Name: fmt.Sprint("node", i)}
		r.Connections = append(r.Connections, tcp(front, service, 80, Allowed, 1), tcp(service, dns, 53, Allowed, 1), tcp(node, service, 8081, Allowed, 1))
	}
	var svg strings.Builder
	if err := WriteGraph(&svg, r, false); err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]int{
		": allowed</title>": 8, "front to service": 8, "front to dns: denied": 1, "from 8 workloads: 53<": 1, "to 8 workloads: 8081<": 1, "node3": 0,
	} {
		if got := strings.Count(svg.String(), text); got != want {
			t.Errorf("%q appears %d times, want %d", text, got, want)
		}
	}
}

func TestASuggestionWarnsThatClientsMayComeThroughOtherNodes(t *testing.T) {
	for node, warns := range map[string]bool{"own": false, "other": true} {
		web, client := pod("web", 2, "own"), End{Kind: Node, Name: node, Address: netip.MustParseAddr("10.244.2.0")}
		var text strings.Builder
		err := Suggest(&text, "shop", Report{Connections: []Connection{tcp(client, web, 80, Allowed, 1), tcp(web, pod("db", 3, "own"), 80, Allowed, 1)}})
		if err != nil || strings.Contains(text.String(), "admits only the nodes that were seen") != warns {
			t.Errorf("from the %s node: %v\n%s", node, err, &text)
		}
	}
}

func TestSuggestedRulesAreExactlyTheConnectionsThatGotThrough(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := anyReport(t)
		nameOf := func(e End) string {
			return fmt.Sprintf("%q", e.Selector["app"]) + map[Kind]string{Address: "2001:db8::1/128"}[e.Kind]
		}
		var want, got []string
		for _, c := range r.Connections {
			if c.Verdict == Denied || c.Source.Address == c.Destination.Address {
				continue
			}
			for direction, e := range map[string]End{"egress": c.Source, "ingress": c.Destination} {
				if e.Kind == Pod {
					want = append(want, fmt.Sprint(direction, nameOf(c.Source), nameOf(c.Destination), c.Port))
				}
			}
		}
		var text strings.Builder
		if err := Suggest(&text, "shop", r); (err != nil) != (len(want) == 0) {
			t.Fatalf("with %d rules due: %v", len(want), err)
		}
		peerName := func(p networkingv1.NetworkPolicyPeer) string {
			if p.IPBlock != nil {
				return `""` + p.IPBlock.CIDR
			}
			return fmt.Sprintf("%q", p.PodSelector.MatchLabels["app"])
		}
		for _, document := range strings.Split(text.String(), "\n---\n")[1:] {
			var p networkingv1.NetworkPolicy
			if err := yaml.UnmarshalStrict([]byte(document), &p); err != nil {
				t.Fatalf("%v in:\n%s", err, document)
			}
			if p.Name == "default-deny" {
				continue
			}
			own := fmt.Sprintf("%q", p.Spec.PodSelector.MatchLabels["app"])
			for _, rule := range p.Spec.Ingress {
				for _, peer := range rule.From {
					for _, port := range rule.Ports {
						got = append(got, fmt.Sprint("ingress", peerName(peer), own, port.Port.IntVal))
					}
				}
			}
			for _, rule := range p.Spec.Egress {
				for _, peer := range rule.To {
					for _, port := range rule.Ports {
						got = append(got, fmt.Sprint("egress", own, peerName(peer), port.Port.IntVal))
					}
				}
			}
		}
		slices.Sort(want)
		if slices.Sort(got); !slices.Equal(got, slices.Compact(want)) {
			t.Fatalf("got %q, want %q from:\n%s", got, slices.Compact(want), text.String())
		}
	})
}
