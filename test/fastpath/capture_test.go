package fastpath_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// capture collects what a device receives, until its result is called. It keeps
// what pick returns of each frame, unless that is nil.
func capture(t *testing.T, h *lab.Host, device string, pick func(frame []byte) []byte) (finish func() []string) {
	return captureDirection(t, h, device, unix.PACKET_HOST, pick)
}

// captureDirection collects what a device sends, for unix.PACKET_OUTGOING, and otherwise what it receives.
func captureDirection(t *testing.T, h *lab.Host, device string, direction byte, pick func(frame []byte) []byte) (finish func() []string) {
	link, err := h.Netlink().LinkByName(device)
	must(t, err)
	var socket int
	h.Must(func() (err error) {
		socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	must(t, unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
	all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	must(t, unix.Bind(socket, &unix.SockaddrLinklayer{Ifindex: link.Attrs().Index, Protocol: all}))

	return func() (frames []string) {
		defer unix.Close(socket)
		for buffer := make([]byte, 1<<16); ; {
			n, from, err := unix.Recvfrom(socket, buffer, 0)
			if err != nil {
				slices.Sort(frames)
				return frames
			}
			if (from.(*unix.SockaddrLinklayer).Pkttype == unix.PACKET_OUTGOING) != (direction == unix.PACKET_OUTGOING) {
				continue
			}
			if frame := pick(buffer[:n]); frame != nil {
				frames = append(frames, fmt.Sprintf("%x", frame))
			}
		}
	}
}

const ethernetLen, udpLen, vxlanLen, vxlanPort = 14, 8, 8, 8472

// normalize verifies the checksums of a frame that holds a whole datagram, and
// blanks what differs from run to run. It returns false for other frames.
func normalize(t *testing.T, frame []byte) bool {
	ip := frame[ethernetLen:]
	var addresses, udp []byte
	switch etherType := binary.BigEndian.Uint16(frame[12:]); {
	case etherType == unix.ETH_P_IP && ip[9] == unix.IPPROTO_UDP && binary.BigEndian.Uint16(ip[6:])&0x3fff == 0:
		if onesSum(ip[:20]) != 0xffff {
			t.Errorf("a bad IP checksum in %x", frame)
		}
		addresses, udp = ip[12:20], ip[20:]
		defer func() { clear(ip[4:6]); clear(ip[10:12]) }() // The ID, and so the checksum.
	case etherType == unix.ETH_P_IPV6 && ip[6] == unix.IPPROTO_UDP:
		addresses, udp = ip[8:40], ip[40:]
	default:
		return false
	}

	tunnel := binary.BigEndian.Uint16(udp[2:]) == vxlanPort
	sound := onesSum(addresses, []byte{0, unix.IPPROTO_UDP}, udp[4:6], udp) == 0xffff
	if tunnel && len(addresses) == 8 { // IPv4 lets a tunnel leave it out.
		sound = sound || udp[6]|udp[7] == 0
		clear(udp[6:8])
	}
	if tunnel && !normalize(t, udp[udpLen+vxlanLen:]) {
		return false
	}
	if !sound {
		t.Errorf("a bad UDP checksum in %.200x", frame)
	}
	return true
}

func onesSum(parts ...[]byte) (sum uint32) {
	for i, b := range slices.Concat(parts...) {
		sum += uint32(b) << (8 * (1 - i%2))
		sum = sum&0xffff + sum>>16
	}
	return sum
}

// tcpFrame returns a frame that holds TCP, or the one that it holds in VXLAN, or nil.
func tcpFrame(frame []byte) []byte {
	var protocol byte
	var transport []byte
	switch ip := frame[ethernetLen:]; binary.BigEndian.Uint16(frame[12:]) {
	case unix.ETH_P_IP:
		protocol, transport = ip[9], ip[20:]
	case unix.ETH_P_IPV6:
		protocol, transport = ip[6], ip[40:]
	}
	switch {
	case protocol == unix.IPPROTO_TCP:
		return frame
	case protocol == unix.IPPROTO_UDP && binary.BigEndian.Uint16(transport[2:]) == vxlanPort:
		return tcpFrame(transport[udpLen+vxlanLen:])
	}
	return nil
}
