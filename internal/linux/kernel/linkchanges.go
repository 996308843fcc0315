package kernel

import "slices"

// maxChangedLinks is where reading every link becomes cheaper than reading each.
const maxChangedLinks = 64

// LinkChanges says which links may have come, gone or changed, in their qdiscs and filters too.
type LinkChanges struct {
	// Indexes is incomplete if All is set.
	Indexes []int
	All     bool
	// Deleted says that at least one link may have gone.
	Deleted bool
}

// Any reports whether anything may have changed.
func (c LinkChanges) Any() bool { return c.All || len(c.Indexes) > 0 }

func (c *LinkChanges) note(e event) {
	switch e := e.(type) {
	case lostEvents:
		c.All, c.Deleted = true, true
	case linkEvent:
		c.Deleted = c.Deleted || e.deleted
		c.Add(e.index)
	case tcEvent:
		c.Add(int(e))
	}
}

// Add notes that some links may have changed.
func (c *LinkChanges) Add(indexes ...int) {
	for _, index := range indexes {
		if c.All = c.All || len(c.Indexes) == maxChangedLinks; !c.All && !slices.Contains(c.Indexes, index) {
			c.Indexes = append(c.Indexes, index)
		}
	}
}

// Merge notes what another set of changes holds.
func (c *LinkChanges) Merge(other LinkChanges) {
	c.All, c.Deleted = c.All || other.All, c.Deleted || other.Deleted
	c.Add(other.Indexes...)
}

// TakeLinkChanges returns what Refresh has seen since the last call.
func (k *Kernel) TakeLinkChanges() LinkChanges {
	changes := k.linkChanges
	k.linkChanges = LinkChanges{}
	return changes
}
