package bandwidth

import (
	"errors"
	"fmt"
	"math"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cni"
	"twill/internal/cni/sandbox"
	"twill/internal/linux/kernel"
)

// maxDelay is how long a packet may wait for tokens beyond the burst, in seconds.
const maxDelay = 0.025

// tokenBucket returns the root qdisc of a link.
func tokenBucket(link netlink.Link, rateBits, burstBits uint64) *netlink.Tbf {
	rate, burst := float64(rateBits/8), float64(burstBits/8)
	return &netlink.Tbf{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT},
		Rate:       rateBits / 8,
		// The kernel takes the burst as the time that it lasts, in ticks.
		Buffer: uint32(min(math.Ceil(burst/rate*1e6*netlink.TickInUsec()), math.MaxUint32)),
		Limit:  uint32(min(rate*maxDelay+burst, math.MaxUint32)),
	}
}

// withPort runs work on the node's end of the pod's interface.
func withPort(call *cni.Call, work func(node *netlink.Handle, port netlink.Link) error) error {
	node, err := kernel.Netlink()
	if err != nil {
		return err
	}
	defer node.Close()
	return sandbox.WithLink(call.Netns, call.IfName, func(_ *sandbox.Sandbox, inner netlink.Link) error {
		port, err := node.LinkByIndex(inner.Attrs().ParentIndex)
		if err != nil || inner.Type() != "veth" || port.Type() != "veth" || port.Attrs().ParentIndex != inner.Attrs().Index {
			return cni.Invalid("bandwidth", "only a veth pair that leads to the node can be limited, and the pod's %s is a %s", call.IfName, inner.Type())
		}
		return work(node, port)
	})
}

// Apply puts the limits on the pod's interface, and adds to the result the device
// that it makes. If it fails, Remove cleans up.
func (l Limits) Apply(call *cni.Call, result *current.Result) error {
	if l == (Limits{}) {
		return nil
	}
	return withPort(call, func(node *netlink.Handle, port netlink.Link) error {
		if l.IngressRate != 0 {
			if err := node.QdiscReplace(tokenBucket(port, l.IngressRate, l.IngressBurst)); err != nil {
				return fmt.Errorf("limit what the pod receives, which needs the module sch_tbf: %w", err)
			}
		}
		if l.EgressRate == 0 {
			return nil
		}
		if err := l.limitEgress(node, call, port, result); err != nil {
			return fmt.Errorf("limit what the pod sends, which needs the modules ifb, sch_tbf, sch_ingress, cls_u32 and act_mirred: %w", err)
		}
		return nil
	})
}

// limitEgress leads what the port receives through an ifb device, since only what a link sends can wait.
func (l Limits) limitEgress(node *netlink.Handle, call *cni.Call, port netlink.Link, result *current.Result) error {
	device, err := findIFB(node, call.ID)
	if err != nil {
		return err
	}
	// An earlier plugin of the chain has set a limit, which this one replaces.
	if device != nil && slices.ContainsFunc(result.Interfaces, func(i *current.Interface) bool { return i.Name == device.Attrs().Name }) {
		return node.QdiscReplace(tokenBucket(device, l.EgressRate, l.EgressBurst))
	}
	if device == nil {
		if device, err = createIFB(node, call.ID, port.Attrs().MTU); err != nil {
			return err
		}
	}
	if err := errors.Join(node.QdiscReplace(tokenBucket(device, l.EgressRate, l.EgressBurst)), node.LinkSetUp(device)); err != nil {
		return err
	}
	// The fast path may have put a clsact qdisc here, which serves as well.
	ingress := netlink.QdiscAttrs{LinkIndex: port.Attrs().Index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_INGRESS}
	if err := node.QdiscAdd(&netlink.Ingress{QdiscAttrs: ingress}); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	result.Interfaces = append(result.Interfaces, sandbox.Describe(device, ""))
	return node.FilterAdd(&netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: port.Attrs().Index, Parent: netlink.HANDLE_MIN_INGRESS, Priority: 1, Protocol: unix.ETH_P_ALL},
		Actions:     []netlink.Action{netlink.NewMirredAction(device.Attrs().Index)},
	})
}

// Check fails unless the limits are in force.
func (l Limits) Check(call *cni.Call) error {
	if l == (Limits{}) {
		return nil
	}
	return withPort(call, func(node *netlink.Handle, port netlink.Link) error {
		if err := checkRate(node, port, l.IngressRate); err != nil || l.EgressRate == 0 {
			return err
		}
		device, err := findIFB(node, call.ID)
		if device == nil {
			return errors.Join(err, errors.New("the device that limits what the pod sends is gone"))
		}
		filters, err := kernel.Dump(func() ([]netlink.Filter, error) { return node.FilterList(port, netlink.HANDLE_MIN_INGRESS) })
		redirects := func(f netlink.Filter) bool {
			u32, ok := f.(*netlink.U32)
			return ok && u32.RedirIndex == device.Attrs().Index
		}
		if !slices.ContainsFunc(filters, redirects) {
			return errors.Join(err, fmt.Errorf("what the pod sends does not pass %s", device.Attrs().Name))
		}
		return checkRate(node, device, l.EgressRate)
	})
}

func checkRate(node *netlink.Handle, link netlink.Link, rateBits uint64) error {
	qdiscs, err := kernel.Dump(func() ([]netlink.Qdisc, error) { return node.QdiscList(link) })
	limits := func(q netlink.Qdisc) bool {
		bucket, ok := q.(*netlink.Tbf)
		return ok && bucket.Rate == rateBits/8
	}
	if err == nil && rateBits != 0 && !slices.ContainsFunc(qdiscs, limits) {
		err = fmt.Errorf("%s is not limited to %d bits a second", link.Attrs().Name, rateBits)
	}
	return err
}
