package conntrack

import (
	"context"
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

// datagramSize is the most that the kernel puts in one datagram of a dump.
const datagramSize = 32 << 10

// A socket carries one request at a time. Its calls block, since the kernel
// does a request's work within them.
type socket struct {
	fd       int
	sequence uint32
	buffer   []byte
}

func openSocket() (*socket, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	return &socket{fd: fd, buffer: make([]byte, datagramSize)}, err
}

func (s *socket) close() error { return unix.Close(s.fd) }

// exchange sends a request, and hands each entry of the answer to visit.
func (s *socket) exchange(ctx context.Context, request message, visit func(Entry) error) error {
	s.sequence++
	binary.NativeEndian.PutUint32(request, uint32(len(request)))
	binary.NativeEndian.PutUint32(request[8:], s.sequence)
	if _, err := unix.Write(s.fd, request); err != nil {
		return err
	}
	for ctx.Err() == nil {
		n, err := unix.Read(s.fd, s.buffer)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return err
		}
		if done, err := s.dispatch(s.buffer[:n], visit); done || err != nil {
			return err
		}
	}
	return ctx.Err()
}

// dispatch reads a datagram, and reports whether it ended the answer.
func (s *socket) dispatch(datagram []byte, visit func(Entry) error) (done bool, err error) {
	const headers = unix.NLMSG_HDRLEN + netfilterHeader
	for len(datagram) > 0 && err == nil {
		if len(datagram) < headers {
			return false, unix.EBADMSG
		}
		size, kind := int(binary.NativeEndian.Uint32(datagram)), binary.NativeEndian.Uint16(datagram[4:])
		switch {
		case size < headers || size > len(datagram):
			return false, unix.EBADMSG
		case binary.NativeEndian.Uint32(datagram[8:]) != s.sequence: // Left by a request that failed.
		case kind == unix.NLMSG_DONE || kind == unix.NLMSG_ERROR:
			if code := int32(binary.NativeEndian.Uint32(datagram[unix.NLMSG_HDRLEN:])); code < 0 {
				return true, unix.Errno(-code)
			}
			return true, nil
		default:
			err = visit(decodeEntry(datagram[headers:size]))
		}
		datagram = datagram[min(aligned(size), len(datagram)):]
	}
	return false, err
}
