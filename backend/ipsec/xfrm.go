package ipsec

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/subnet"
)

// flannelReqID is in all of Flannel's policies.
const flannelReqID = 11

// A policy is an entry of the kernel's XFRM policy database.
type policy struct {
	selector
	action
}

// A selector is a policy's key.
type selector struct {
	direction netlink.Dir
	src, dst  netip.Prefix
	// interfaceID is zero for packets that don't pass through an XFRM interface.
	interfaceID uint32
}

// An action either blocks packets, or demands an ESP tunnel between two addresses.
type action struct {
	block    bool
	priority uint32
	from, to netip.Addr
	// reqID picks among the tunnel's SAs. Inbound, zero accepts any.
	reqID uint32
}

func (s selector) String() string { return fmt.Sprintf("src %s dst %s %s", s.src, s.dst, s.direction) }

// refusal is marked as twill's by its priority, which is also below any that people choose.
func refusal() action { return action{block: true, priority: interfaceID()} }

func (p policy) isOwn() bool { return p.interfaceID == interfaceID() || p.action == refusal() }

func (p policy) isFlannels(pods subnet.Networks) bool {
	return p.interfaceID == 0 && p.reqID == flannelReqID && pods.Covers(p.src) && pods.Covers(p.dst)
}

// policiesFor returns a peer's policies. With refuseClear, packets from its
// subnet are accepted only through the device.
func policiesFor(c connection, reqID uint32, refuseClear bool) (policies []policy) {
	for family, theirs := range c.remoteSubnets {
		if !theirs.IsValid() {
			continue
		}
		ours := c.localSubnets[family]
		policies = append(policies, policy{selector{netlink.XFRM_DIR_OUT, ours, theirs, interfaceID()}, action{from: c.local, to: c.remote, reqID: reqID}})
		for _, direction := range []netlink.Dir{netlink.XFRM_DIR_IN, netlink.XFRM_DIR_FWD} {
			policies = append(policies, policy{selector{direction, theirs, ours, interfaceID()}, action{from: c.remote, to: c.local}})
			if refuseClear {
				policies = append(policies, policy{selector{direction, theirs, ours, 0}, refusal()})
			}
		}
	}
	return policies
}

func (s selector) request() *netlink.XfrmPolicy {
	return &netlink.XfrmPolicy{Dir: s.direction, Src: kernel.IPNet(s.src), Dst: kernel.IPNet(s.dst), Ifid: int(s.interfaceID)}
}

func (s selector) remove() error { return netlink.XfrmPolicyDel(s.request()) }

// put adds the policy, or replaces in place the one with its selector.
func (p policy) put() error {
	request := p.request()
	if request.Priority = int(p.priority); p.block {
		request.Action = netlink.XFRM_POLICY_BLOCK
	} else {
		request.Tmpls = []netlink.XfrmPolicyTmpl{{
			Src: p.from.AsSlice(), Dst: p.to.AsSlice(), Proto: netlink.XFRM_PROTO_ESP, Mode: netlink.XFRM_MODE_TUNNEL, Reqid: int(p.reqID),
		}}
	}
	return netlink.XfrmPolicyUpdate(request)
}

// readPolicies returns the policies that select by addresses alone. The library's
// own list takes an IPv6 prefix that ends in 96 zero bits for IPv4.
func readPolicies() ([]policy, error) {
	messages, err := kernel.Dump(func() ([][]byte, error) {
		return nl.NewNetlinkRequest(nl.XFRM_MSG_GETPOLICY, unix.NLM_F_DUMP).Execute(unix.NETLINK_XFRM, nl.XFRM_MSG_NEWPOLICY)
	})
	if err != nil {
		return nil, err
	}
	var policies []policy
	for _, message := range messages {
		info := nl.DeserializeXfrmUserpolicyInfo(message)
		attributes, err := nl.ParseRouteAttrAsMap(message[info.Len():])
		if err != nil {
			return nil, err
		}
		s := info.Sel
		if _, marked := attributes[nl.XFRMA_MARK]; marked || s.Proto != 0 || s.Ifindex != 0 {
			continue
		}
		p := policy{
			selector{direction: netlink.Dir(info.Dir), src: netip.PrefixFrom(addr(s.Saddr, s.Family), int(s.PrefixlenS)), dst: netip.PrefixFrom(addr(s.Daddr, s.Family), int(s.PrefixlenD))},
			action{block: netlink.PolicyAction(info.Action) == netlink.XFRM_POLICY_BLOCK, priority: info.Priority},
		}
		if id, found := attributes[nl.XFRMA_IF_ID]; found {
			p.interfaceID = nl.NativeEndian().Uint32(id.Value)
		}
		if templates := attributes[nl.XFRMA_TMPL].Value; len(templates) == nl.SizeofXfrmUserTmpl {
			t := nl.DeserializeXfrmUserTmpl(templates)
			if t.XfrmId.Proto == unix.IPPROTO_ESP && netlink.Mode(t.Mode) == netlink.XFRM_MODE_TUNNEL && t.Optional == 0 {
				p.from, p.to, p.reqID = addr(t.Saddr, t.Family), addr(t.XfrmId.Daddr, t.Family), t.Reqid
			}
		}
		policies = append(policies, p)
	}
	return policies, nil
}

func addr(raw nl.XfrmAddress, family uint16) netip.Addr {
	if family == unix.AF_INET {
		return netip.AddrFrom4([4]byte(raw[:4]))
	}
	return netip.AddrFrom16(raw)
}

// readSA fails with ESRCH if the kernel has no such SA.
func readSA(to netip.Addr, spi uint32) (*netlink.XfrmState, error) {
	return netlink.XfrmStateGet(&netlink.XfrmState{Dst: to.AsSlice(), Spi: int(spi), Proto: netlink.XFRM_PROTO_ESP})
}
