package connections

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

const (
	// Past these, addresses without a name share one box, and so do nodes.
	maxAddresses, maxNodes = 8, 3
	// minFolded is the fewest arrows that a caption replaces.
	minFolded = 6
)

// graphOf makes a box of each workload, and an arrow of each verdict between two.
func graphOf(r Report) (boxes []*box, arrows []*arrow) {
	unnamed, nodes := map[netip.Addr]bool{}, map[string]bool{}
	for _, c := range r.Connections {
		for _, e := range []End{c.Source, c.Destination} {
			if e.Name == "" {
				unnamed[e.Address] = true
			} else if e.Kind == Node {
				nodes[e.Name] = true
			}
		}
	}
	byName := map[[2]string]*box{}
	boxOf := func(e End, role string) *box {
		title, subtitle := cmp.Or(e.Name, e.Address.String()), string(e.Kind)
		switch kind, name, found := strings.Cut(e.Workload, "/"); {
		case found:
			title, subtitle = name, kind+" in "+e.Namespace
		case e.Name == "" && len(unnamed) > maxAddresses:
			title, subtitle = "other addresses", role
		case e.Kind == Node && len(nodes) > maxNodes:
			title, subtitle = "nodes", role
		}
		name := [2]string{title, subtitle}
		if byName[name] == nil {
			byName[name] = &box{title: title, subtitle: subtitle, kind: e.Kind, namespace: e.Namespace}
			boxes = append(boxes, byName[name])
		}
		return byName[name]
	}
	type route struct {
		from, to *box
		verdict  Verdict
	}
	byRoute := map[route]*arrow{}
	for _, c := range r.Connections {
		k := route{boxOf(c.Source, "clients"), boxOf(c.Destination, "servers"), c.Verdict}
		if byRoute[k] == nil {
			byRoute[k] = &arrow{from: k.from, to: k.to, verdict: c.Verdict}
			arrows = append(arrows, byRoute[k])
		}
		byRoute[k].ports = append(byRoute[k].ports, c.PortName())
	}
	arrows = foldHubs(boxes, foldLoops(arrows), "from", func(a *arrow) (hub, peer *box) { return a.to, a.from })
	return boxes, foldHubs(boxes, arrows, "to", func(a *arrow) (hub, peer *box) { return a.from, a.to })
}

func foldLoops(arrows []*arrow) []*arrow {
	return slices.DeleteFunc(arrows, func(a *arrow) bool {
		if a.from == a.to {
			a.from.captions = append(a.from.captions, caption{"to itself", []string{a.from.title}, a.ports, a.verdict})
		}
		return a.from == a.to
	})
}

// foldHubs writes as a caption what a box may do with most workloads, outside its
// own namespace. The arrows of DNS, monitoring and kubelets' probes would hide all others.
func foldHubs(boxes []*box, arrows []*arrow, direction string, ends func(*arrow) (hub, peer *box)) []*arrow {
	workloads, spokes := 0, map[*box][]*arrow{}
	for _, b := range boxes {
		if b.kind == Pod {
			workloads++
		}
	}
	for _, a := range arrows {
		if hub, peer := ends(a); a.verdict == Allowed && peer.kind == Pod && peer.namespace != hub.namespace {
			spokes[hub] = append(spokes[hub], a)
		}
	}
	folded := map[*arrow]bool{}
	for hub, own := range spokes {
		if len(own) < minFolded || 2*len(own) <= workloads {
			continue
		}
		c := caption{peers: fmt.Sprintf("%s %d workloads", direction, len(own)), verdict: Allowed}
		for _, a := range own {
			_, peer := ends(a)
			c.names, c.ports, folded[a] = append(c.names, peer.title), append(c.ports, a.ports...), true
		}
		hub.captions = append(hub.captions, c)
	}
	return slices.DeleteFunc(arrows, func(a *arrow) bool { return folded[a] })
}
