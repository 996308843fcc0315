package fastpath

import (
	"cmp"
	"math"
	"time"
)

// maxActionAge is how long a flow's action lasts on a node where nothing changes.
const maxActionAge = 30 * time.Second

// limits holds the reasons to leave packets to the slow path. Each is empty if there is none.
type limits struct {
	// all applies to every packet.
	all string
	// tunnel applies to the VXLAN device's work, and young to connections that have just begun.
	tunnel, young string
	// unwatched is why a change could go unnoticed, so that each flow needs a probe every second.
	unwatched string
	// lastNamedPort is the highest port of a client's whose UDP answers must each meet the rules.
	lastNamedPort uint16
}

func (l limits) partial() (lines []string) {
	for _, limit := range [][2]string{
		{"leaves the tunnel to its device", l.tunnel},
		{"leaves short connections to the slow path", l.young},
		{"learns each flow again every second", l.unwatched},
	} {
		if limit[1] != "" {
			lines = append(lines, limit[0]+", because "+limit[1])
		}
	}
	return lines
}

// renew looks at the node, and lets the programs go on for a second from when it began to.
// So any change holds within a second, whatever becomes of the agent.
func (m *flowManager) renew() error {
	began := uptime()
	found, err := m.look()
	if err == nil {
		m.grant(began+leaseTime, found)
	}
	return err
}

// look notes whether the node has changed, and finds and publishes its limits.
func (m *flowManager) look() (limits, error) {
	changed, err := m.changes.take()
	if err != nil {
		return limits{}, err
	}
	layout := m.layout()
	rules, rulesChanged, err := m.rules.Read(layout.tunnelPorts())
	if err != nil {
		return limits{}, err
	}
	bridge, tunnel, err := m.bypassed.look(layout, changed)
	if err != nil {
		return limits{}, err
	}
	accounting, err := readSetting("acct")
	if err != nil {
		return limits{}, err
	}
	found := limits{
		all: cmp.Or(rules.Forwarded, bridge), tunnel: cmp.Or(rules.Tunnelled, tunnel),
		young: rules.Young, unwatched: rules.Unannounced, lastNamedPort: rules.LastNamedPort,
	}
	if accounting != 0 {
		found.all = "nf_conntrack_acct is on, and conntrack must count every packet"
	}
	if layout.bridgedUnderlay {
		found.young = cmp.Or(found.young, "the underlay is a bridge")
	}
	if !m.settings.announces {
		found.unwatched = cmp.Or(found.unwatched, "nf_conntrack_events is off")
	}
	if changed || rulesChanged || found.unwatched != "" {
		m.lastChange = uptime() + 1
	}
	m.aside = found.all != ""
	m.setLimits(found)
	return found, nil
}

func (m *flowManager) grant(until time.Duration, l limits) {
	unless := func(reason string) time.Duration {
		if l.all != "" || reason != "" {
			return 0
		}
		return until
	}
	// Each probe also keeps conntrack's entry alive.
	unchangedSince := max(m.lastChange, until-min(maxActionAge, m.settings.shortest/2))
	if l.unwatched != "" {
		unchangedSince = math.MaxInt64
	}
	_ = m.programs.LastNamedPort.Set(l.lastNamedPort) // It fails only for a value of another size.
	setTime(m.programs.UnchangedSince, unchangedSince)
	setTime(m.programs.FlowsUntil, unless(""))
	setTime(m.programs.YoungUntil, unless(l.young))
	setTime(m.programs.TunnelUntil, unless(l.tunnel))
}
