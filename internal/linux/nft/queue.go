package nft

import (
	"encoding/binary"
	"fmt"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
)

// Queue hands a packet to the process that has bound a queue, and accepts it if none has.
func Queue(number uint16) Expr {
	return Raw(fmt.Sprintf("queue flags bypass to %d", number), &expr.Queue{Num: number, Total: 1, Flag: expr.QueueFlagBypass})
}

// XtablesQueue is Queue for a kernel that has only iptables' NFQUEUE target.
func XtablesQueue(number uint16) Expr {
	const revision, queues, bypass, padding = 3, 1, 1, 0
	var info xt.Unknown
	for _, field := range []uint16{number, queues, bypass, padding} {
		info = binary.NativeEndian.AppendUint16(info, field)
	}
	return Raw(fmt.Sprintf("xt target NFQUEUE %d", number), &expr.Target{Name: "NFQUEUE", Rev: revision, Info: &info})
}
