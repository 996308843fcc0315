// Package nfqueue lets a process look at packets before the kernel sends them on.
//
// It speaks the protocol itself, because the libraries lose packets at both ends of
// a queue's life: they bind it before they configure it, and close it without draining it.
package nfqueue

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Numbers of linux/netfilter/nfnetlink_queue.h.
const (
	messagePacket, messageVerdict, messageConfig = 0, 1, 2

	packetHeader, verdictHeader, packetPayload = 1, 2, 10

	configCommand, configParameters, configLength, configMask, configFlags = 1, 2, 3, 4, 5

	commandBind, copyPacket = 1, 2
	flagFailOpen, flagGSO   = 1, 4

	verdictDrop, verdictAccept = 0, 1
)

const (
	// maxLength is how many packets may wait. Later ones pass unseen.
	maxLength  = 4096
	readBuffer = 8 << 20
	// netfilterHeader precedes a message's attributes.
	netfilterHeader = 4
)

// A Queue receives the packets that rules send to its number.
type Queue struct {
	conn   *netlink.Conn
	number uint16
}

// Open binds a queue. Its packets wait from then on, so call Run.
func Open(number uint16) (*Queue, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("open netfilter's queue %d: %w", number, err)
	}
	q, flags := &Queue{conn, number}, be32(flagFailOpen|flagGSO)
	if err = errors.Join(conn.SetReadBuffer(readBuffer), conn.SetOption(netlink.NoENOBUFS, true)); err == nil {
		err = q.bind(
			netlink.Attribute{Type: configCommand, Data: []byte{commandBind, 0, 0, 0}},
			netlink.Attribute{Type: configParameters, Data: append(be32(math.MaxUint16), copyPacket)},
			netlink.Attribute{Type: configLength, Data: be32(maxLength)},
			netlink.Attribute{Type: configMask, Data: flags}, netlink.Attribute{Type: configFlags, Data: flags})
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open netfilter's queue %d: %w; the kernel needs nfnetlink_queue, and no other program may use the number", number, err), conn.Close())
	}
	return q, nil
}

// bind asks for no acknowledgement, since packets may come ahead of it. A refusal
// is queued before the write returns, and then there are no packets.
func (q *Queue) bind(attributes ...netlink.Attribute) error {
	raw, err := q.conn.SyscallConn()
	if err = errors.Join(err, q.send(messageConfig, attributes...)); err != nil {
		return err
	}
	return errors.Join(raw.Control(func(fd uintptr) {
		var first [unix.NLMSG_HDRLEN + 4]byte
		_, _, nothing := unix.Recvfrom(int(fd), first[:], unix.MSG_PEEK|unix.MSG_DONTWAIT)
		if nothing == nil && binary.NativeEndian.Uint16(first[4:]) == unix.NLMSG_ERROR {
			err = unix.Errno(-int32(binary.NativeEndian.Uint32(first[unix.NLMSG_HDRLEN:])))
		}
	}), err)
}

func be32(n uint32) []byte { return binary.BigEndian.AppendUint32(nil, n) }

func (q *Queue) send(kind netlink.HeaderType, attributes ...netlink.Attribute) error {
	encoded, err := netlink.MarshalAttributes(attributes)
	if err != nil {
		return err
	}
	header := binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, q.number)
	_, err = q.conn.Send(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_QUEUE<<8 | kind, Flags: netlink.Request}, Data: append(header, encoded...),
	})
	return err
}

// A Packet starts with its IP header. Its Data is valid only during the call that gets it.
type Packet struct {
	// Hook is where it was queued, such as unix.NF_INET_PRE_ROUTING.
	Hook uint8
	Data []byte
}

// Run shows each packet to inspect, which says whether it goes on. When ctx ends it
// serves those that still wait, lets later ones pass, and closes the queue.
func (q *Queue) Run(ctx context.Context, inspect func(Packet) (pass bool)) (err error) {
	defer func() { err = errors.Join(err, q.conn.Close()) }()
	raw, err := q.conn.SyscallConn()
	if err != nil {
		return err
	}
	// The deadline cannot be set only if the socket is closed, which ends the read too.
	defer context.AfterFunc(ctx, func() { _ = q.conn.SetReadDeadline(time.Now()) })()

	buffer := make([]byte, math.MaxUint16+os.Getpagesize())
	serveOne := func(fd uintptr) error {
		n, err := unix.Read(int(fd), buffer)
		if err != nil {
			return err
		}
		return q.serve(buffer[:n], inspect)
	}
	waitErr := raw.Read(func(fd uintptr) (done bool) {
		for err = nil; err == nil && ctx.Err() == nil; {
			err = serveOne(fd)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	if ctx.Err() == nil {
		return fmt.Errorf("read netfilter's queue %d: %w", q.number, errors.Join(waitErr, err))
	}

	err = q.send(messageConfig, netlink.Attribute{Type: configLength, Data: be32(0)})
	waitErr = raw.Control(func(fd uintptr) {
		for err == nil {
			err = serveOne(fd)
		}
	})
	if errors.Is(err, unix.EAGAIN) {
		return waitErr
	}
	return err
}

// serve ignores an error message: the kernel drops what waits when a hook or a device goes, and then refuses its verdict.
func (q *Queue) serve(message []byte, inspect func(Packet) bool) error {
	if binary.NativeEndian.Uint16(message[4:]) != unix.NFNL_SUBSYS_QUEUE<<8|messagePacket {
		return nil
	}
	var packet Packet
	var id uint32
	for rest := message[unix.NLMSG_HDRLEN+netfilterHeader:]; len(rest) >= unix.NLA_HDRLEN; {
		size := int(binary.NativeEndian.Uint16(rest))
		switch value := rest[unix.NLA_HDRLEN:size]; binary.NativeEndian.Uint16(rest[2:]) {
		case packetHeader:
			id, packet.Hook = binary.BigEndian.Uint32(value), value[6]
		case packetPayload:
			packet.Data = value
		}
		rest = rest[min((size+3)&^3, len(rest)):]
	}
	verdict := be32(verdictDrop)
	if inspect(packet) {
		verdict = be32(verdictAccept)
	}
	return q.send(messageVerdict, netlink.Attribute{Type: verdictHeader, Data: binary.BigEndian.AppendUint32(verdict, id)})
}
