package ipsec

import (
	"slices"
	"time"
)

const (
	// settleSeconds is how long a responder waits for a sign that the initiator has installed its SAs.
	settleSeconds = 3
	// A session is renewed after renewTime and a random part of renewSpread, so that one
	// end goes first, or Flannel does. The rest of lifeTime lets an agent be down.
	renewTime, renewSpread = 61 * time.Minute, 4 * time.Minute
	lifeTime               = 2 * time.Hour
)

// A session describes the newest child SA with a peer, and is zero if there is none.
//
// A responder installs its SAs before the initiator does, and the kernel sends by
// the newest that fits the policy, so each handshake would lose packets. Each
// therefore gets a reqid of its own, and the outbound policy moves to that only once
// the session has settled. A rekeying inherits the reqid, so a new handshake takes its place.
type session struct {
	reqID uint32
	// settled says that the peer can receive by it.
	settled bool
	// handshake is when it was negotiated or rekeyed.
	handshake time.Time
	// inbound holds the SPIs of all the children: the peer may send by any.
	inbound []uint32
}

func (s session) exists() bool { return s.reqID != 0 }

func sessionOf(sas []ikeSA, now time.Time) (s session) {
	var newest uint32
	for _, sa := range sas {
		for _, child := range sa.Children {
			if !slices.Contains([]string{"INSTALLED", "REKEYING", "UPDATING"}, child.State) {
				continue
			}
			in, _ := child.spis()
			if s.inbound = append(s.inbound, in); child.ID > newest {
				newest, s.reqID, s.handshake = child.ID, child.ReqID, now.Add(-time.Duration(child.Age)*time.Second)
				s.settled = sa.Initiator || child.PacketsIn > 0 || child.Age >= settleSeconds
			}
		}
	}
	return s
}
