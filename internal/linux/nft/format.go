package nft

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

func (p part) format(v Value) string {
	if v.low == v.high {
		return p.formatConstant([]byte(v.low))
	}
	if mask, isPrefix := v.mask(); isPrefix && p.needs != nil {
		length := 0
		for _, b := range mask {
			length += bits.OnesCount8(b)
		}
		return p.formatConstant([]byte(v.low)) + "/" + strconv.Itoa(length)
	}
	return p.formatConstant([]byte(v.low)) + "-" + p.formatConstant([]byte(v.high))
}

var protocolNames = map[byte]string{
	unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp",
	unix.IPPROTO_GRE: "gre", unix.IPPROTO_ICMPV6: "icmpv6", unix.IPPROTO_SCTP: "sctp",
}

func (p part) formatConstant(b []byte) string {
	whole := len(b) == int(p.datatype.Bytes)
	switch {
	case p.datatype == nftables.TypeIFName && whole:
		return strconv.Quote(unix.ByteSliceToString(b))
	case p.datatype == nftables.TypeIFName:
		return strconv.Quote(string(b) + "*")
	case !whole:
	case p.needs != nil:
		addr, _ := netip.AddrFromSlice(b)
		return addr.String()
	case p.datatype == nftables.TypeEtherAddr:
		return net.HardwareAddr(b).String()
	case p.datatype == nftables.TypeInetService:
		return strconv.Itoa(int(binary.BigEndian.Uint16(b)))
	case p.datatype == nftables.TypeInetProto && protocolNames[b[0]] != "":
		return protocolNames[b[0]]
	case p.datatype == nftables.TypeFIBAddr && string(b) == Local.low:
		return "local"
	case p.datatype == nftables.TypeCTDir && b[0] < 2:
		return [...]string{"original", "reply"}[b[0]]
	case p.inHostOrder():
		return strconv.FormatUint(uint64(binary.NativeEndian.Uint32(b)), 10)
	case len(b) == 1:
		return strconv.Itoa(int(b[0]))
	}
	return fmt.Sprintf("%#x", b)
}

var bitNames = map[nftables.SetDatatype]map[uint32]string{
	nftables.TypeCTState:  {Invalid: "invalid", Established: "established", Related: "related", New: "new", Untracked: "untracked"},
	nftables.TypeCTStatus: {Confirmed: "confirmed", SourceTranslated: "snat", DestTranslated: "dnat"},
}

func (p part) formatBits(mask uint32) string {
	var names []string
	for rest := mask; rest != 0; rest &= rest - 1 {
		name, known := bitNames[p.datatype][rest&-rest]
		if !known {
			return fmt.Sprintf("%#x", mask)
		}
		names = append(names, name)
	}
	if len(names) == 1 {
		return names[0]
	}
	return "(" + strings.Join(names, " | ") + ")"
}
