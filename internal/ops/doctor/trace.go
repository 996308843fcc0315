package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"twill/internal/finding"
	"twill/internal/linux/kernel"
	"twill/internal/lookup"
	"twill/internal/status"
	"twill/internal/subsystem"
)

// targetsAtOnce is how many of a Service's endpoints are followed together.
const targetsAtOnce = 8

// A step is one check on a packet's way. One that doesn't apply has no name.
type step func(context.Context) status.Check

// A trace is this node's part in a question about a connection.
type trace struct {
	*nodeState
	subsystems []subsystem.Subsystem
	plan       lookup.Plan
	// bothNodes says that the node at the other end follows its own part.
	bothNodes bool
}

// Trace follows a connection through the kernel's real tables on this node, as
// far as it gets, to each endpoint if it is to a Service.
func Trace(ctx context.Context, options Options, query lookup.Query) (finding.Report, error) {
	n, err := readNode(ctx, options)
	if err != nil {
		return nil, err
	}
	t := trace{nodeState: n, subsystems: options.Subsystems}
	if n.NoAgent == nil {
		t.plan, err = status.LookupEndpoint.Call(ctx, query)
	} else {
		t.plan, err = lookup.Resolver{NoAPI: n.NoAgent, Locate: n.Locate}.Resolve(ctx, query)
	}
	if err != nil {
		return nil, err
	}
	if len(t.plan.Targets) > 0 && !slices.ContainsFunc(t.plan.Targets, t.involves) {
		return nil, fmt.Errorf("neither end is on this node; run this on the node of %s, or add --cluster", t.plan.Source)
	}
	return append(t.plan.Report(), t.run(ctx)...), nil
}

// TracePart is Trace for a plan that was made elsewhere, and that each node
// with an end of the connection gets.
func TracePart(ctx context.Context, options Options, plan lookup.Plan) (finding.Report, error) {
	n, err := readNode(ctx, options)
	if err != nil {
		return nil, err
	}
	return trace{n, options.Subsystems, plan, true}.run(ctx), nil
}

// isOwn reports whether an address is the node's own, and not a pod's.
func (n *nodeState) isOwn(addr netip.Addr) bool {
	return slices.ContainsFunc(n.Host.Interfaces, func(link kernel.Interface) bool {
		return slices.ContainsFunc(link.Addresses, func(own netip.Prefix) bool { return own.Addr() == addr })
	})
}

func (n *nodeState) isHere(addr netip.Addr) bool { return n.IsLocal(addr) || n.isOwn(addr) }

func (t trace) involves(target lookup.Target) bool {
	return t.isHere(t.plan.Source.Addr) || t.isEntry(target) || t.isHere(target.Addr)
}

// isEntry is plan.Entry for a node that may not know its name, since its agent may be down.
func (t trace) isEntry(target lookup.Target) bool {
	if via := t.plan.Via; via != nil && via.Node != "" {
		return via.Node == t.Node || t.isOwn(via.Addr)
	}
	return t.isHere(t.plan.Source.Addr) || t.plan.Source.Node == "" && t.isHere(target.Addr)
}

func (t trace) run(ctx context.Context) finding.Report {
	report, via := finding.Report{}, t.plan.Via
	if t.plan.Detours() && t.isHere(t.plan.Source.Addr) && len(t.plan.Targets) > 0 {
		toEntry := t
		toEntry.plan = lookup.Plan{Source: t.plan.Source, FromPodNetwork: t.plan.FromPodNetwork}
		if report = follow(ctx, toEntry.stepsThrough(*via)); report.Err() != nil {
			return report
		}
	}
	// A node's address that a cloud translates is not its own, and cannot be tried from here.
	if via != nil && slices.ContainsFunc(t.plan.Targets, t.isEntry) && (via.Node == "" || t.isOwn(via.Addr)) {
		report = append(report, checkTranslation(t.plan))
	}
	reports := make([]finding.Report, len(t.plan.Targets))
	var group errgroup.Group
	group.SetLimit(targetsAtOnce)
	for i, target := range t.plan.Targets {
		group.Go(func() error {
			if reports[i] = follow(ctx, t.stepsTo(target)); t.plan.Service != "" && len(reports[i]) > 0 {
				reports[i] = condense(target, reports[i])
			}
			return nil
		})
	}
	_ = group.Wait() // Each failure is in its report.
	return append(report, slices.Concat(reports...)...)
}

// follow takes the steps up to the first fault.
func follow(ctx context.Context, steps []step) (report finding.Report) {
	for _, step := range steps {
		if result := step(ctx); result.Check != "" {
			report = append(report, result)
		}
		if report.Err() != nil {
			break
		}
	}
	return report
}

// condense leaves one line for an endpoint, or those of the steps that did not pass.
func condense(target lookup.Target, steps finding.Report) finding.Report {
	const check = "endpoint"
	var report finding.Report
	for _, result := range steps {
		for _, fault := range result.Faults {
			report = append(report, status.Failed(check, "%s: %s: %s", target, result.Check, fault))
		}
		if result.Unknown != "" {
			report = append(report, status.Undecided(check, "%s: %s: %s", target, result.Check, result.Unknown))
		}
	}
	if len(report) == 0 {
		report = append(report, status.Checked(check, fmt.Sprintf("%s passes %d steps on this node", target, len(steps))))
	}
	return report
}

// stepsThrough returns this node's steps on the way to a target.
func (t trace) stepsThrough(target lookup.Target) []step {
	source := t.plan.Source.Addr
	atEntry, atTarget := t.Sources(t.plan, target)
	// One node can answer for both ends' policies only if they see the same packet.
	alone := !t.bothNodes && !t.plan.Detours() && slices.Equal(atEntry, atTarget)
	out, back := &tracer{nodeState: t.nodeState, source: source, dest: target.Addr}, &tracer{nodeState: t.nodeState, source: target.Addr, dest: atTarget[0]}
	onward := []step{out.route, out.resolve, out.encapsulate, out.arrive}
	switch entry := t.isEntry(target); {
	case entry && t.isHere(source):
		return slices.Concat(out.podSteps(), t.filters(atEntry, target, alone), onward)
	case t.isHere(target.Addr):
		return slices.Concat(t.filters(atTarget, target, alone), back.podSteps(), []step{ofReplies(back.route), ofReplies(back.resolve), ofReplies(back.encapsulate)})
	case entry:
		return slices.Concat(t.filters(atEntry, target, alone), onward)
	}
	return nil
}

// stepsTo adds the target's port, and names the parts of the way that nobody follows.
func (t trace) stepsTo(target lookup.Target) []step {
	steps, entry := t.stepsThrough(target), t.isEntry(target)
	if t.isHere(target.Addr) || entry && (!t.bothNodes || target.Node == "") {
		steps = append(steps, func(ctx context.Context) status.Check { return t.checkPort(ctx, target) })
	}
	ends := []lookup.End{t.plan.Source, target.End}
	if via := t.plan.Via; via != nil && via.Node != "" && !entry {
		ends = append(ends, via.End)
	}
	for _, end := range ends {
		if !t.isHere(end.Addr) && (!t.bothNodes || end.Node == "" && entry) {
			steps = append(steps, func(context.Context) status.Check { return outOfSight(end) })
		}
	}
	return steps
}

// podSteps lead from a local pod to the node. The node's own packets have none.
func (t *tracer) podSteps() []step {
	if t.isOwn(t.source) {
		return nil
	}
	return []step{t.leavePod, t.crossBridge}
}

func ofReplies(take step) step {
	return func(ctx context.Context) status.Check {
		result := take(ctx)
		if result.Check != "" {
			result.Check = "reply's " + result.Check
		}
		return result
	}
}

func outOfSight(end lookup.End) status.Check {
	if end.Node == "" {
		return status.Undecided("beyond", "the way between this node and %s is not followed", end.Addr)
	}
	return status.Undecided("beyond", "the way on %s is not followed; --cluster follows it there", end.Node)
}

// filters returns the steps of the subsystems that may drop the packet, whichever of the sources it has.
func (t trace) filters(sources []netip.Addr, target lookup.Target, alone bool) (steps []step) {
	packet := subsystem.Packet{
		Source: sources[0], Dest: target.Addr, Port: target.Port, In: t.linkTo(sources[0]), Out: t.linkTo(target.Addr),
		Translated: t.plan.Via != nil && t.isEntry(target), BothNodes: !alone,
	}
	for _, s := range t.subsystems {
		filter, ok := s.(subsystem.Tracer)
		if !ok {
			continue
		}
		steps = append(steps, func(ctx context.Context) status.Check {
			usual, other := filter.Trace(ctx, &t.Examination, packet), packet
			for _, other.Source = range sources[1:] {
				if result := filter.Trace(ctx, &t.Examination, other); result.Passed() != usual.Passed() {
					return status.Undecided(usual.Check, "it depends on whether %s is masqueraded to %s, as is usual; then: %s",
						other.Source, packet.Source, usual.Found+usual.Unknown+strings.Join(usual.Faults, "; "))
				}
			}
			return usual
		})
	}
	return steps
}

// linkTo names the interface that leads to an address. It is empty for the node's own.
func (n *nodeState) linkTo(addr netip.Addr) string {
	if n.isOwn(addr) {
		return ""
	}
	if routes, err := netlink.RouteGet(addr.AsSlice()); err == nil {
		if i := slices.IndexFunc(n.Host.Interfaces, func(link kernel.Interface) bool { return link.Index == routes[0].LinkIndex }); i >= 0 {
			return n.Host.Interfaces[i].Name
		}
	}
	return "(none)" // The step for the route reports it.
}
