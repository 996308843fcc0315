package udp

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"unsafe"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

const (
	// The kernel's bounds on the datagrams of one segmented send.
	maxSegments = 64
	maxPayload  = maxPacket - 40 - headerLen
	// receiveBatch is how many datagrams, or merged runs of them, one call takes.
	receiveBatch = 32
	// socketBuffer holds the bursts that arrive while the agent waits for a CPU.
	socketBuffer = 4 << 20
)

// A socket sends and receives many datagrams in one system call. One goroutine
// may send while another receives.
type socket struct {
	conn *net.UDPConn

	payload, segmentOption []byte

	// batches serves IPv6 as well: nothing in recvmmsg depends on the family.
	batches  *ipv4.PacketConn
	messages []ipv4.Message
}

func listen(local netip.AddrPort) (*socket, error) {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(local))
	if err != nil {
		return nil, fmt.Errorf("%w; stop the flanneld or other program that holds the port, or change Backend.Port", err)
	}
	if raw, err := conn.SyscallConn(); err == nil {
		// A kernel that refuses one of these is slower, and no less right.
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_GRO, 1)
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer)
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer)
		})
	}
	s := &socket{conn: conn, batches: ipv4.NewPacketConn(conn), segmentOption: make([]byte, unix.CmsgSpace(2))}
	header := (*unix.Cmsghdr)(unsafe.Pointer(&s.segmentOption[0]))
	header.Level, header.Type = unix.SOL_UDP, unix.UDP_SEGMENT
	header.SetLen(unix.CmsgLen(2))
	for _, buffer := range makeBuffers(receiveBatch) {
		s.messages = append(s.messages, ipv4.Message{Buffers: [][]byte{buffer}, OOB: make([]byte, unix.CmsgSpace(4))})
	}
	return s, nil
}

// send sends each packet as a datagram. All but the last must have one size.
func (s *socket) send(packets [][]byte, remote netip.AddrPort) {
	size := len(packets[0])
	for run := range slices.Chunk(packets, max(1, min(maxSegments, maxPayload/size))) {
		// The kernel won't segment for a path whose MTU is too small, nor in
		// older releases for a NIC with no checksum offload.
		if len(run) > 1 && s.sendSegmented(run, size, remote) == nil {
			continue
		}
		for _, packet := range run {
			_, _ = s.conn.WriteToUDPAddrPort(packet, remote)
		}
	}
}

// sendSegmented hands over packets as one payload, which the kernel or the NIC cuts up again.
func (s *socket) sendSegmented(packets [][]byte, size int, remote netip.AddrPort) error {
	s.payload = s.payload[:0]
	for _, packet := range packets {
		s.payload = append(s.payload, packet...)
	}
	binary.NativeEndian.PutUint16(s.segmentOption[unix.CmsgLen(0):], uint16(size))
	_, _, err := s.conn.WriteMsgUDPAddrPort(s.payload, s.segmentOption, remote)
	return err
}

// receive waits for datagrams, and calls deliver with each that has arrived.
func (s *socket) receive(deliver func(packet []byte)) error {
	count, err := s.batches.ReadBatch(s.messages, 0)
	if err != nil {
		return err
	}
	for _, message := range s.messages[:count] {
		size := message.N
		// UDP_GRO is the only control message that the socket asks for.
		if message.NN >= unix.CmsgLen(4) {
			size = int(binary.NativeEndian.Uint32(message.OOB[unix.CmsgLen(0):]))
		}
		for packet := range slices.Chunk(message.Buffers[0][:message.N], max(1, size)) {
			deliver(packet)
		}
	}
	return nil
}
