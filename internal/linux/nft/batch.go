package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A batch is a row of netlink messages that the kernel applies together.
//
// The nftables library has the kernel acknowledge each message and echo each
// rule, which costs more than the rules do, and it cannot encode a field of a
// connection's reply. So changes are encoded here, and only read through it.
type batch struct {
	data []byte
	// messageAt is where the last message starts.
	messageAt int
}

// buffers saves growing a batch anew for each step of a large change.
var buffers = sync.Pool{New: func() any { return new([]byte) }}

// message ends the last message and starts another.
func (b *batch) message(kind, flags uint16, family Family, resource uint16) {
	b.endMessage()
	b.messageAt = len(b.data)
	b.data = append(b.data, make([]byte, unix.NLMSG_HDRLEN)...)
	binary.NativeEndian.PutUint16(b.data[b.messageAt+4:], kind)
	binary.NativeEndian.PutUint16(b.data[b.messageAt+6:], unix.NLM_F_REQUEST|flags)
	b.data = binary.BigEndian.AppendUint16(append(b.data, byte(family), unix.NFNETLINK_V0), resource)
}

func (b *batch) endMessage() {
	if len(b.data) > 0 {
		binary.NativeEndian.PutUint32(b.data[b.messageAt:], uint32(len(b.data)-b.messageAt))
	}
}

// request starts a message to nftables.
func (b *batch) request(kind, flags uint16, family Family) {
	if len(b.data) == 0 {
		b.message(unix.NFNL_MSG_BATCH_BEGIN, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES)
	}
	b.message(unix.NFNL_SUBSYS_NFTABLES<<8|kind, flags, family, 0)
}

// open starts an attribute, and returns the position that close needs.
func (b *batch) open(kind uint16) (at int) {
	b.data = binary.NativeEndian.AppendUint16(append(b.data, 0, 0), kind)
	return len(b.data) - unix.NLA_HDRLEN
}

func (b *batch) close(at int) {
	binary.NativeEndian.PutUint16(b.data[at:], uint16(len(b.data)-at))
	b.data = append(b.data, make([]byte, padded(len(b.data))-len(b.data))...)
}

func (b *batch) nested(kind uint16, write func()) {
	at := b.open(unix.NLA_F_NESTED | kind)
	write()
	b.close(at)
}

func (b *batch) bytes(kind uint16, value []byte) {
	at := b.open(kind)
	b.data = append(b.data, value...)
	b.close(at)
}

func (b *batch) text(kind uint16, value string) {
	at := b.open(kind)
	b.data = append(append(b.data, value...), 0)
	b.close(at)
}

func (b *batch) uint32(kind uint16, value uint32) {
	at := b.open(kind)
	b.data = binary.BigEndian.AppendUint32(b.data, value)
	b.close(at)
}

func (b *batch) uint64(kind uint16, value uint64) {
	at := b.open(kind)
	b.data = binary.BigEndian.AppendUint64(b.data, value)
	b.close(at)
}

// send applies the batch. The kernel does all its work, and queues an answer for
// each message that it refuses, before the write returns. So there is nothing to
// wait for, and no deadline that a slow write could miss.
func (b *batch) send(socket *netlink.Conn) error {
	if len(b.data) == 0 {
		return nil
	}
	b.message(unix.NFNL_MSG_BATCH_END, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES)
	b.endMessage()
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) {
		if _, err = unix.Write(int(fd), b.data); err == nil {
			err = firstRefusal(int(fd))
		}
	})
	if err != nil {
		return fmt.Errorf("the kernel answers: %w", err)
	}
	return closed
}

// firstRefusal returns the first queued error. The later ones only follow from it.
func firstRefusal(socket int) error {
	var answer [unix.NLMSG_HDRLEN + 4]byte
	switch _, _, err := unix.Recvfrom(socket, answer[:], unix.MSG_DONTWAIT); {
	case errors.Is(err, unix.EAGAIN):
		return nil
	case err != nil:
		return err
	default:
		return unix.Errno(-int32(binary.NativeEndian.Uint32(answer[unix.NLMSG_HDRLEN:])))
	}
}
