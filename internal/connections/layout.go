package connections

import (
	"cmp"
	"math"
	"slices"
)

// A box is a workload, node or address in the picture, or a place that a long arrow passes through.
type box struct {
	title, subtitle string
	kind            Kind
	namespace       string
	column          int
	x, y, height    float64
	// left and right hold the neighbours in the columns beside it, once for each arrow.
	left, right []*box
	in, out     []*arrow
	captions    []caption
}

// A caption is a line in a box, in place of arrows.
type caption struct {
	// peers is like "to itself", and names lists them.
	peers        string
	names, ports []string
	verdict      Verdict
}

// An arrow stands for all the connections of one verdict between two boxes.
type arrow struct {
	from, to *box
	verdict  Verdict
	ports    []string
	// path runs from left to right. That is against the arrow if it closes a cycle.
	path     []*box
	backward bool
	// startY and endY are where it meets its first and last box.
	startY, endY float64
}

const (
	boxWidth, boxHeight = 220.0, 48.0
	columnGap, rowGap   = 170.0, 22.0
	arrowSpacing        = 17.0
	captionHeight       = 14.0
	margin, topMargin   = 24.0, 64.0
)

// layOut puts clients to the left of their servers, and returns the size of the picture.
func layOut(boxes []*box, arrows []*arrow) (width, height float64) {
	assignColumns(boxes, arrows)
	var columns [][]*box
	place := func(b *box) {
		for len(columns) <= b.column {
			columns = append(columns, nil)
		}
		columns[b.column] = append(columns[b.column], b)
	}
	for _, b := range boxes {
		place(b)
	}
	for _, a := range arrows {
		first, last := a.ends()
		a.path = []*box{first}
		for column := first.column + 1; column <= last.column; column++ {
			next, previous := last, a.path[len(a.path)-1]
			if column < last.column {
				next = &box{column: column}
				place(next)
			}
			previous.right, next.left = append(previous.right, next), append(next.left, previous)
			a.path = append(a.path, next)
		}
		first.out, last.in = append(first.out, a), append(last.in, a)
	}
	for _, b := range boxes {
		b.height = max(boxHeight+captionHeight*float64(len(b.captions)), arrowSpacing*float64(max(len(b.in), len(b.out))+1))
	}
	height = orderColumns(columns)
	for _, b := range boxes {
		b.x = margin + float64(b.column)*(boxWidth+columnGap)
		spread(b, b.out, func(a *arrow) (*float64, *box) { return &a.startY, a.path[1] })
		spread(b, b.in, func(a *arrow) (*float64, *box) { return &a.endY, a.path[len(a.path)-2] })
	}
	return 2*margin + float64(len(columns))*(boxWidth+columnGap) - columnGap, height + margin
}

func (a *arrow) ends() (left, right *box) {
	if a.backward {
		return a.to, a.from
	}
	return a.from, a.to
}

// assignColumns turns around the arrows that close cycles, and gives each box the length of the longest path to it.
func assignColumns(boxes []*box, arrows []*arrow) {
	leaving, arriving := map[*box][]*arrow{}, map[*box]int{}
	for _, a := range arrows {
		leaving[a.from] = append(leaving[a.from], a)
		arriving[a.to]++
	}
	const visiting, done = 1, 2
	state, finished := map[*box]int{}, map[*box]int{}
	var visit func(*box)
	visit = func(b *box) {
		state[b] = visiting
		for _, a := range leaving[b] {
			if a.backward = state[a.to] == visiting; state[a.to] == 0 {
				visit(a.to)
			}
		}
		state[b], finished[b] = done, len(finished)
	}
	for _, b := range slices.SortedStableFunc(slices.Values(boxes), func(a, b *box) int { return arriving[a] - arriving[b] }) {
		if state[b] == 0 {
			visit(b)
		}
	}
	// A box finishes after all that lie to its right.
	for _, a := range slices.SortedStableFunc(slices.Values(arrows), func(a, b *arrow) int {
		leftA, _ := a.ends()
		leftB, _ := b.ends()
		return finished[leftB] - finished[leftA]
	}) {
		left, right := a.ends()
		right.column = max(right.column, left.column+1)
	}
}

// orderColumns moves each box towards its neighbours, so that few arrows cross, and returns the height.
func orderColumns(columns [][]*box) (height float64) {
	stack := func(column []*box, top float64) (bottom float64) {
		for _, b := range column {
			b.y, top = top+b.height/2, top+b.height+rowGap
		}
		return top - rowGap
	}
	for _, column := range columns {
		height = max(height, stack(column, 0))
	}
	centre := func(column []*box) { stack(column, topMargin+(height-stack(column, 0))/2) }
	for _, column := range columns {
		centre(column)
	}
	for round := range 7 {
		for i := range columns {
			column, neighbours := columns[i], func(b *box) []*box { return b.left }
			if round%2 == 1 {
				column, neighbours = columns[len(columns)-1-i], func(b *box) []*box { return b.right }
			}
			wanted := map[*box]float64{}
			for _, b := range column {
				if len(b.left)+len(b.right) == 0 {
					wanted[b] = math.Inf(1) // Out of the arrows' way.
				} else if len(neighbours(b)) == 0 {
					wanted[b] = b.y
				}
				for _, n := range neighbours(b) {
					wanted[b] += n.y / float64(len(neighbours(b)))
				}
			}
			slices.SortStableFunc(column, func(a, b *box) int { return cmp.Compare(wanted[a], wanted[b]) })
			centre(column)
		}
	}
	return topMargin + height
}

// spread gives each arrow on one side of a box a place of its own, in the order of their other ends.
func spread(b *box, arrows []*arrow, end func(*arrow) (y *float64, other *box)) {
	slices.SortStableFunc(arrows, func(one, another *arrow) int {
		_, first := end(one)
		_, second := end(another)
		return cmp.Compare(first.y, second.y)
	})
	for i, a := range arrows {
		y, _ := end(a)
		*y = b.y + arrowSpacing*(float64(i)-float64(len(arrows)-1)/2)
	}
}
