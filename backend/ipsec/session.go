package ipsec

import (
	"slices"
	"time"
)

const (
	// settleSeconds is how long a responder waits for a sign that the initiator has installed its SAs.
	settleSeconds = 3
	// A session is renewed after renewTime and a random part of renewSpread, so that one
	// end goes first, or Flannel does. The time until retireTime lets an agent be down.
	renewTime, renewSpread = 61 * time.Minute, 3 * time.Minute
	// The agent deletes SAs before they expire. Otherwise charon makes them anew, at
	// both ends and with their old reqid, however many newer ones there are.
	retireTime, lifeTime = 119 * time.Minute, 2 * time.Hour
)

// timeLeft is how long an established IKE SA is kept: until its youngest child retires.
func (sa ikeSA) timeLeft() (left time.Duration) {
	for _, child := range sa.Children {
		left = max(left, retireTime-time.Duration(child.Age)*time.Second)
	}
	return left
}

func (sa ikeSA) isSpent() bool { return sa.State == "ESTABLISHED" && sa.timeLeft() == 0 }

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
	// nextRetirement is when the first of the IKE SAs is spent.
	nextRetirement time.Time
}

func (s session) exists() bool { return s.reqID != 0 }

func sessionOf(sas []ikeSA, now time.Time) (s session) {
	var newest uint32
	for _, sa := range sas {
		if at := now.Add(sa.timeLeft()); at.After(now) && (s.nextRetirement.IsZero() || at.Before(s.nextRetirement)) {
			s.nextRetirement = at
		}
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
