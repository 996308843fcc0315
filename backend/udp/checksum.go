package udp

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"twill/subnet"
)

// mendZeroChecksum writes as 0xffff a UDP checksum that package tun has computed as zero.
// Zero means that there is none, and an IPv6 receiver drops such a datagram.
func mendZeroChecksum(packet []byte) {
	const nextHeaderAt, addressesAt = 6, 8
	start := subnet.IPv6.HeaderLen()
	if len(packet) < start+headerLen || packet[0]>>4 != 6 || packet[nextHeaderAt] != unix.IPPROTO_UDP {
		return
	}
	checksum := packet[start+headerLen-2:]
	if binary.BigEndian.Uint16(checksum) != 0 {
		return
	}
	// A pod's own tunnel may leave the checksum out on purpose. Then the sum differs.
	sum := uint64(unix.IPPROTO_UDP + len(packet) - start)
	for i, b := range packet[addressesAt:] {
		sum += uint64(b) << (8 * (1 - i%2))
	}
	if sum%0xffff == 0 {
		binary.BigEndian.PutUint16(checksum, 0xffff)
	}
}
