package ipsec

import (
	"context"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Watch follows the kernel's policies, and the loss of SAs, which charon doesn't
// notice. It is a job, so it runs again after the socket overflows.
func (b *ipsec) Watch(ctx context.Context, wake func()) error {
	socket, err := nl.Subscribe(unix.NETLINK_XFRM, nl.XFRMNLGRP_POLICY, nl.XFRMNLGRP_SA)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, socket.Close)
	b.policies.overflowed.Store(true)
	b.ike.recheckAll()
	for wake(); ; {
		messages, _, err := socket.Receive()
		if err != nil {
			return err
		}
		for _, message := range messages {
			switch message.Header.Type {
			case nl.XFRM_MSG_NEWPOLICY, nl.XFRM_MSG_UPDPOLICY, nl.XFRM_MSG_DELPOLICY, nl.XFRM_MSG_FLUSHPOLICY:
				b.policies.events.Add(1)
			case nl.XFRM_MSG_DELSA:
				b.ike.recheckSA(nl.Swap32(nl.DeserializeXfrmUsersaId(message.Data).Spi))
			case nl.XFRM_MSG_FLUSHSA:
				b.ike.recheckAll()
			}
		}
		if b.policies.isStale() {
			wake()
		}
	}
}
