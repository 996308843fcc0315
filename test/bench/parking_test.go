package bench

import (
	"testing"

	"golang.org/x/sys/unix"
)

// batchSize is about as many sockets as one message can hold.
const batchSize = 250

// A parking is a queue of batches of sockets. They wait in messages on a Unix socket,
// where they stay open and do not count against the process's limit on open files.
type parking struct {
	b       *testing.B
	in, out int
}

func newParking(b *testing.B) *parking {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	stopOn(b, err)
	b.Cleanup(func() { _, _ = unix.Close(ends[0]), unix.Close(ends[1]) })
	stopOn(b, unix.SetsockoptInt(ends[0], unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 8<<20))
	return &parking{b, ends[0], ends[1]}
}

func (p *parking) put(batch []channel) {
	sockets := make([]int, len(batch))
	for i, c := range batch {
		sockets[i] = c.socket
	}
	stopOn(p.b, unix.Sendmsg(p.in, []byte{0}, unix.UnixRights(sockets...), nil, 0))
	for _, socket := range sockets {
		stopOn(p.b, unix.Close(socket))
	}
}

func (p *parking) take() (batch []channel) {
	control := make([]byte, unix.CmsgSpace(4*batchSize))
	_, size, _, _, err := unix.Recvmsg(p.out, make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	stopOn(p.b, err)
	messages, err := unix.ParseSocketControlMessage(control[:size])
	stopOn(p.b, err)
	sockets, err := unix.ParseUnixRights(&messages[0])
	stopOn(p.b, err)
	for _, socket := range sockets {
		batch = append(batch, channel{socket: socket})
	}
	return batch
}
