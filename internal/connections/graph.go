package connections

import (
	"bytes"
	"cmp"
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
)

const (
	maxPorts    = 3
	maxTitle    = 24
	legendWidth = 560.0
)

var (
	verdicts = []Verdict{Allowed, Audited, Denied}
	colours  = map[Verdict]string{Allowed: "#2f6f4f", Audited: "#b26a00", Denied: "#c62828"}
	dashes   = map[Verdict]string{Allowed: "none", Audited: "2 3", Denied: "7 4"}
	fills    = map[Kind]string{Pod: "#e8f0fe", Node: "#ede7f6", Address: "#f1f3f4"}
)

// WriteGraph draws a map of workloads as SVG, or as a page that holds it. It refers to no other file.
func WriteGraph(w io.Writer, r Report, asHTML bool) error {
	boxes, arrows := graphOf(r)
	width, height := layOut(boxes, arrows)
	width, height = max(width, legendWidth), height+18*float64(len(r.Notes))

	var svg bytes.Buffer
	if asHTML {
		svg.WriteString("<!DOCTYPE html>\n<meta charset=\"utf-8\">\n<title>Connections</title>\n")
	}
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%.0f" height="%.0f" font-family="sans-serif" font-size="12">`+"\n", width, height)
	svg.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	for i, verdict := range verdicts {
		x := margin + 120*float64(i)
		fmt.Fprintf(&svg, `<path d="M%.0f 26h34" %s/><text x="%.0f" y="30" fill="%s">%s</text>`+"\n", x, stroke(verdict), x+40, colours[verdict], verdict)
	}
	for _, a := range arrows {
		a.draw(&svg)
	}
	for _, a := range arrows {
		a.label(&svg)
	}
	for _, b := range boxes {
		b.draw(&svg)
	}
	for i, note := range r.Notes {
		fmt.Fprintf(&svg, `<text x="%.0f" y="%.0f" fill="#555">%s</text>`+"\n", margin, height-18*float64(i)-8, escape(note))
	}
	svg.WriteString("</svg>\n")
	_, err := svg.WriteTo(w)
	return err
}

func escape(text string) string { return html.EscapeString(printable(text)) }

func stroke(verdict Verdict) string {
	return fmt.Sprintf(`fill="none" stroke="%s" stroke-width="1.6" stroke-dasharray="%s"`, colours[verdict], dashes[verdict])
}

func listPorts(ports []string, limit int) string {
	ports = slices.Compact(slices.SortedFunc(slices.Values(ports), func(a, b string) int { return cmp.Or(len(a)-len(b), cmp.Compare(a, b)) }))
	// TCP goes without saying.
	text := strings.ReplaceAll(strings.Join(ports[:min(len(ports), limit)], ", "), "/TCP", "")
	if len(ports) > limit {
		text += fmt.Sprintf(" +%d", len(ports)-limit)
	}
	return escape(text)
}

// span returns where the arrow leaves its left box, and where it meets its right one.
func (a *arrow) span() (left, right float64) {
	return a.path[0].x + boxWidth, a.path[len(a.path)-1].x
}

// labelRoom is the straight part of an arrow before its head, which has its ports.
const labelRoom = 70.0

func (a *arrow) draw(svg *bytes.Buffer) {
	left, right := a.span()
	x, y := left, a.startY
	path := fmt.Sprintf("M%.0f %.0f", x, y)
	if a.backward {
		x += labelRoom
		path += fmt.Sprintf("H%.0f", x)
	}
	for i, next := range a.path[1:] {
		nextX, nextY := left+columnGap+float64(i)*(boxWidth+columnGap), next.y
		curveEnd, straightEnd := nextX, nextX+boxWidth
		if i == len(a.path)-2 {
			if nextY, straightEnd = a.endY, nextX; !a.backward {
				curveEnd -= labelRoom
			}
		}
		path += fmt.Sprintf("C%.0f %.0f %.0[1]f %.0[3]f %.0f %.0[3]fH%.0[5]f", (x+curveEnd)/2, y, nextY, curveEnd, straightEnd)
		x, y = straightEnd, nextY
	}
	head := fmt.Sprintf("M%.0f %.0fl-9 -4v8z", right, a.endY)
	if a.backward {
		head = fmt.Sprintf("M%.0f %.0fl9 -4v8z", left, a.startY)
	}
	fmt.Fprintf(svg, `<g><title>%s to %s: %s</title><path d="%s" %s/><path d="%s" fill="%s"/></g>`+"\n",
		escape(a.from.title), escape(a.to.title), a.verdict, path, stroke(a.verdict), head, colours[a.verdict])
}

func (a *arrow) label(svg *bytes.Buffer) {
	left, right := a.span()
	x, y, anchor := right-13, a.endY, "end"
	if a.backward {
		x, y, anchor = left+13, a.startY, "start"
	}
	fmt.Fprintf(svg, `<text x="%.0f" y="%.0f" text-anchor="%s" font-size="11" fill="%s">%s</text>`+"\n", x, y-3, anchor, colours[a.verdict], listPorts(a.ports, maxPorts))
}

func (b *box) draw(svg *bytes.Buffer) {
	shorten := func(text string, limit int) string {
		if text = printable(text); len(text) > limit {
			return escape(text[:limit-1]) + "…"
		}
		return escape(text)
	}
	middle, y := b.x+boxWidth/2, b.y-3-captionHeight*float64(len(b.captions))/2
	fmt.Fprintf(svg, `<g text-anchor="middle"><title>%s, %s</title>`, escape(b.title), escape(b.subtitle))
	fmt.Fprintf(svg, `<rect x="%.0f" y="%.0f" width="%.0f" height="%.0f" rx="7" fill="%s" stroke="#5f6368"/>`, b.x, b.y-b.height/2, boxWidth, b.height, fills[b.kind])
	fmt.Fprintf(svg, `<text x="%.0f" y="%.0f" font-size="13" font-weight="bold">%s</text>`, middle, y, shorten(b.title, maxTitle))
	fmt.Fprintf(svg, `<text x="%.0f" y="%.0f" font-size="11" fill="#555">%s</text>`, middle, y+16, shorten(b.subtitle, maxTitle+8))
	for i, c := range b.captions {
		fmt.Fprintf(svg, `<text x="%.0f" y="%.0f" font-size="11" fill="%s">%s: %s<title>%s</title></text>`,
			middle, y+16+captionHeight*float64(i+1), colours[c.verdict], c.peers, listPorts(c.ports, 2), escape(strings.Join(c.names, ", ")))
	}
	svg.WriteString("</g>\n")
}
