package podbridge

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"twill/internal/atomicfile"
	"twill/internal/cnistate"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/smallfile"
	"twill/internal/subsystem"
	"twill/subnet"
)

const (
	mtuSubject = "pods' MTU"
	// addTimeout is how long an ADD that read the old subnet.env may take to attach its pod.
	addTimeout = 2 * time.Minute
)

// An mtuTarget is what a pod's interface should be like.
type mtuTarget struct {
	// link is the most that it takes. Route is the most that it sends through its
	// gateway if that is less, as during a change of backend, and otherwise zero.
	link, route int
}

func targetOf(plan model.NodePlan) mtuTarget {
	t := mtuTarget{link: min(max(plan.MTU, plan.ReceiveMTU), kernel.MaxVethMTU)}
	if plan.MTU < t.link {
		t.route = plan.MTU
	}
	return t
}

// An mtuFollower takes running pods to the plan's MTU. It does nothing until that changes.
type mtuFollower struct {
	journal *journal.Journal
	job     *job.Job
	target  mtuTarget
	host    *kernel.Host
	// ours holds each MTU that pods have had from twill in the present change.
	// Any other is one that the conflist or the pod chose.
	ours []int
	// changed is when the target last did.
	changed time.Time
	// sockets belongs to the job while that is busy.
	sockets podSockets
	// resized is the latest outcome of the job.
	resized atomic.Pointer[outcome]
}

type outcome struct {
	target mtuTarget
	// missed, if not nil, names the pods that keep their MTU.
	missed error
}

// start must come before this agent writes subnet.env, which says what the pods have.
func (f *mtuFollower) start(env subsystem.Env) {
	f.journal, f.job, f.sockets = env.Journal, env.Jobs.New(), podSockets{}
	// Where these cannot be read, no pod is known to have another MTU.
	f.ours, _, _ = smallfile.ReadJSON[[]int](cnistate.MTUFile)
	text, _ := smallfile.Read(env.SubnetFile)
	if earlier, err := subnet.ParseEnv(text); err == nil {
		f.note(min(earlier.MTU, kernel.MaxVethMTU))
	}
}

func (f *mtuFollower) note(mtu int) {
	if mtu != 0 && !slices.Contains(f.ours, mtu) {
		f.ours = append(f.ours, mtu)
	}
}

// sync waits until the pods have followed, since the backend goes on to narrow the path once nothing does.
func (f *mtuFollower) sync(pass *model.Pass) error {
	target := targetOf(pass.Plan)
	retargeted := target != f.target
	if retargeted {
		f.note(target.link)
		f.note(target.route)
	}
	if len(f.ours) == 1 {
		f.target = target
		return nil
	}
	if retargeted {
		if servesPods(pass) {
			if err := atomicfile.WriteJSONUnsynced(cnistate.MTUFile, f.ours); err != nil {
				return err
			}
		}
		f.target, f.changed = target, time.Now()
	}
	if !servesPods(pass) {
		f.journal.Report(mtuSubject, nil)
		return nil
	}
	if retargeted || pass.Links.Any() || pass.Host != f.host {
		f.host = pass.Host
		r := resize{target: target, ours: slices.Clone(f.ours), sockets: f.sockets}
		f.job.Submit(func(ctx context.Context) error {
			missed, err := r.run(ctx)
			if err == nil {
				f.resized.Store(&outcome{target, missed})
			}
			return err
		})
	}
	last := f.resized.Load()
	if err := f.job.Err(); err != nil {
		return err
	} else if last == nil || last.target != target {
		return fmt.Errorf("%w for the pods to take the MTU %d", journal.ErrWaiting, pass.Plan.MTU)
	}
	// Such pods still work, so the node stays ready.
	f.journal.Report(mtuSubject, last.missed)
	if !pass.Tick || f.job.Busy() {
		return nil
	}
	f.sockets.settle()
	if last.missed == nil && target.route == 0 && time.Since(f.changed) > addTimeout {
		f.ours = []int{target.link}
		f.sockets.keepOnly(nil)
		return atomicfile.Remove(cnistate.MTUFile)
	}
	return nil
}

// servesPods reports whether the bridge is a gateway of this pod network.
func servesPods(pass *model.Pass) bool {
	bridge, _ := pass.Host.Interface(kernel.PodBridge)
	return slices.ContainsFunc(bridge.Addresses, func(address netip.Prefix) bool { return isPodGateway(pass, address) })
}

func isPodGateway(pass *model.Pass, address netip.Prefix) bool {
	return pass.Node.Networks.Covers(address) && address == subnet.Gateway(address.Masked())
}
