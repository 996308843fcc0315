package fastpath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	attribute "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_conntrack.h, nf_conntrack_common.h and nf_conntrack_tcp.h.
const (
	attrHelper = 5

	statusSeenReply = 1 << 1
	statusAssured   = 1 << 2
	statusNAT       = 3 << 4
	statusSeqAdjust = 1 << 6
	statusOffloaded = 1 << 14

	tcpEstablished = 3

	tcpLiberal        = 0x08
	tcpUnacknowledged = 0x10
	tcpMaxAckSet      = 0x20
	tcpWindowFlags    = tcpLiberal | tcpUnacknowledged | tcpMaxAckSet
)

type tuple struct {
	protocol uint8
	src, dst netip.AddrPort
}

func (t tuple) reversed() tuple { return tuple{t.protocol, t.dst, t.src} }

// A connection is an entry of conntrack's.
type connection struct {
	original, reply tuple
	status          uint32
	timeout         time.Duration
	hasHelper       bool
	tcpState        uint8
	tcpFlags        [2]uint8
}

// established reports whether the connection is open, and conntrack has nothing
// to do to its packets but translate their addresses and ports.
func (c connection) established() bool {
	if c.hasHelper || c.status&(statusSeenReply|statusSeqAdjust|statusOffloaded) != statusSeenReply {
		return false
	}
	return c.original.protocol != unix.IPPROTO_TCP || c.tcpState == tcpEstablished && c.status&statusAssured != 0
}

// translates reports whether it is conntrack that turns one tuple into the
// other. IPVS, for one, translates by a table of its own.
func (c connection) translates(from, to tuple) bool {
	if from != to && c.status&statusNAT == 0 {
		return false
	}
	return from == c.original && to == c.reply.reversed() || from == c.reply && to == c.original.reversed()
}

// conntrack speaks ctnetlink. The libraries that do can neither clear a TCP
// flag without also writing the state, nor stream a dump.
type conntrack struct{ socket *nl.SocketHandle }

func openConntrack() (conntrack, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return conntrack{}, fmt.Errorf("opening conntrack: %w; load the module nf_conntrack_netlink", err)
	}
	return conntrack{&nl.SocketHandle{Socket: socket}}, nil
}

// get finds a connection by either of its tuples, or returns unix.ENOENT.
func (c conntrack) get(t tuple) (found connection, err error) {
	err = c.ask(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_ACK, t.family(), t.encode, func(c connection) { found = c })
	return found, err
}

func (c conntrack) each(visit func(connection)) error {
	return c.ask(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, unix.AF_UNSPEC, func(*attribute.AttributeEncoder) {}, visit)
}

// relax has conntrack accept a TCP connection's packets wherever they lie in the
// sequence, and forget what it awaits. A timeout other than zero replaces the entry's.
func (c conntrack) relax(t tuple, timeout time.Duration) error {
	return c.ask(nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK, t.family(), func(e *attribute.AttributeEncoder) {
		t.encode(e)
		if timeout != 0 {
			e.Uint32(nl.CTA_TIMEOUT, uint32(timeout/time.Second))
		}
		nest(e, nl.CTA_PROTOINFO, func(e *attribute.AttributeEncoder) {
			nest(e, nl.CTA_PROTOINFO_TCP, func(e *attribute.AttributeEncoder) {
				valueAndMask := []byte{tcpLiberal, tcpWindowFlags}
				e.Bytes(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, valueAndMask)
				e.Bytes(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, valueAndMask)
			})
		})
	}, func(connection) {})
}

func (c conntrack) ask(message, flags int, family uint8, encode func(*attribute.AttributeEncoder), visit func(connection)) error {
	encoder := attribute.NewAttributeEncoder()
	encoder.ByteOrder = binary.BigEndian
	encode(encoder)
	attributes, err := encoder.Encode()
	if err != nil {
		return err
	}
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|message, flags)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: c.socket}
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	request.AddRawData(attributes)

	var garbled error
	err = request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(answer []byte) bool {
		var found connection
		if found, garbled = decodeConnection(answer[nl.SizeofNfgenmsg:]); garbled == nil {
			visit(found)
		}
		return garbled == nil
	})
	return errors.Join(err, garbled)
}

func (t tuple) family() uint8 { return uint8(nl.GetIPFamily(t.src.Addr().AsSlice())) }

func (t tuple) encode(e *attribute.AttributeEncoder) {
	src, dst := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if t.src.Addr().Is6() {
		src, dst = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	nest(e, nl.CTA_TUPLE_ORIG, func(e *attribute.AttributeEncoder) {
		nest(e, nl.CTA_TUPLE_IP, func(e *attribute.AttributeEncoder) {
			e.Bytes(src, t.src.Addr().AsSlice())
			e.Bytes(dst, t.dst.Addr().AsSlice())
		})
		nest(e, nl.CTA_TUPLE_PROTO, func(e *attribute.AttributeEncoder) {
			e.Uint8(nl.CTA_PROTO_NUM, t.protocol)
			e.Uint16(nl.CTA_PROTO_SRC_PORT, t.src.Port())
			e.Uint16(nl.CTA_PROTO_DST_PORT, t.dst.Port())
		})
	})
}

func decodeConnection(attributes []byte) (connection, error) {
	var c connection
	d, err := attribute.NewAttributeDecoder(attributes)
	if err != nil {
		return c, err
	}
	d.ByteOrder = binary.BigEndian
	for d.Next() {
		switch d.Type() {
		case nl.CTA_TUPLE_ORIG:
			c.original = decodeTuple(d)
		case nl.CTA_TUPLE_REPLY:
			c.reply = decodeTuple(d)
		case nl.CTA_STATUS:
			c.status = d.Uint32()
		case nl.CTA_TIMEOUT:
			c.timeout = time.Duration(d.Uint32()) * time.Second
		case attrHelper:
			c.hasHelper = true
		case nl.CTA_PROTOINFO:
			eachGrandchild(d, c.decodeProtocolInfo)
		}
	}
	return c, d.Err()
}

func (c *connection) decodeProtocolInfo(protocol uint16, d *attribute.AttributeDecoder) {
	if protocol != nl.CTA_PROTOINFO_TCP {
		return
	}
	switch d.Type() {
	case nl.CTA_PROTOINFO_TCP_STATE:
		c.tcpState = d.Uint8()
	case nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, nl.CTA_PROTOINFO_TCP_FLAGS_REPLY:
		c.tcpFlags[d.Type()-nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL] = uint8(d.Uint16() >> 8) // The rest is a mask.
	}
}

func decodeTuple(d *attribute.AttributeDecoder) tuple {
	var (
		protocol         uint8
		src, dst         netip.Addr
		srcPort, dstPort uint16
	)
	eachGrandchild(d, func(part uint16, d *attribute.AttributeDecoder) {
		type path [2]uint16
		switch (path{part, d.Type()}) {
		case path{nl.CTA_TUPLE_IP, nl.CTA_IP_V4_SRC}, path{nl.CTA_TUPLE_IP, nl.CTA_IP_V6_SRC}:
			src, _ = netip.AddrFromSlice(d.Bytes())
		case path{nl.CTA_TUPLE_IP, nl.CTA_IP_V4_DST}, path{nl.CTA_TUPLE_IP, nl.CTA_IP_V6_DST}:
			dst, _ = netip.AddrFromSlice(d.Bytes())
		case path{nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM}:
			protocol = d.Uint8()
		case path{nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_SRC_PORT}:
			srcPort = d.Uint16()
		case path{nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_DST_PORT}:
			dstPort = d.Uint16()
		}
	})
	return tuple{protocol, netip.AddrPortFrom(src, srcPort), netip.AddrPortFrom(dst, dstPort)}
}

func nest(e *attribute.AttributeEncoder, kind uint16, encode func(*attribute.AttributeEncoder)) {
	e.Nested(kind, func(e *attribute.AttributeEncoder) error { encode(e); return nil })
}

// eachGrandchild visits what lies two levels inside the current attribute.
func eachGrandchild(d *attribute.AttributeDecoder, visit func(parent uint16, d *attribute.AttributeDecoder)) {
	d.Nested(func(child *attribute.AttributeDecoder) error {
		for child.Next() {
			if child.TypeFlags()&attribute.Nested == 0 {
				continue
			}
			child.Nested(func(grandchild *attribute.AttributeDecoder) error {
				for grandchild.Next() {
					visit(child.Type(), grandchild)
				}
				return nil
			})
		}
		return nil
	})
}
