package ruleset

import "time"

// The bits of a packet's mark that the guard sets on what an isolated pod sends.
// Neither leaves the pods' bridge.
const (
	// UncheckedMark is the one that the rules clear.
	UncheckedMark = 0x800
	// IsolatedMark tells the guard to look at the packet's stamp.
	IsolatedMark = 0x1000
)

// A Version is an even number that grows with the rules' changes. The rules stamp it
// in a packet's priority, so that the guard can tell them from a saved copy of older
// ones. It follows the clock, so it also grows from one agent or boot to the next.
type Version uint32

// FirstVersion is far above the priorities that packets have otherwise.
const FirstVersion Version = 1 << 30

// VersionInterval is the least time between two versions. A new one rewrites
// the hooks' chains, and the kernel then validates the whole table.
const VersionInterval = time.Second

// versionAt counts from 2004, and lasts until 2072.
func versionAt(now time.Time) Version {
	return Version(max(2*(now.Unix()-1<<30), int64(FirstVersion)))
}

// leaving is the stamp of a packet whose sender's rules decide on it in the early hook.
func (v Version) leaving() uint32 { return uint32(v) }

// arriving is the stamp of a packet on its way to a pod, or to the node.
func (v Version) arriving() uint32 { return uint32(v) + 1 }

// Version returns that of the rules, and whether they have changed since they got
// it. If so, a Commit after VersionInterval gives them a new one.
func (t *Tables) Version() (version Version, outdated bool) { return t.version, t.outdated }

// advanceVersion gives the next Commit a new version, if one is due and may be had.
func (t *Tables) advanceVersion() {
	t.outdated = t.plan != nil && !t.audit && (t.outdated || t.inet.Changed() || t.bridge.Changed())
	if now := time.Now(); t.outdated && now.Unix() != t.versionSecond {
		t.version, t.versionSecond, t.outdated = max(t.version+2, versionAt(now)), now.Unix(), false
		t.switchDue = true
		t.switchFrame()
	}
}
