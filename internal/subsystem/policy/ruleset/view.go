package ruleset

import (
	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// A view is a way to read a connection off one of its packets. Every policy has a
// chain for each, so that a connection stops both ways when its permission goes.
type view uint8

const (
	// original is for a packet from the client, whose headers say all.
	original view = iota
	// reply is for a packet from the server. NAT may have rewritten it, so it asks conntrack.
	reply
)

var views = [...]view{original, reply}

// clients and servers are indexed by view and family. A large policy needs them too often to make them anew.
var clients, servers = func() (clients, servers [len(views)][2]nft.Field) {
	for _, family := range subnet.Families {
		clients[original][family], servers[original][family] = nft.Source(family), nft.Dest(family)
		clients[reply][family], servers[reply][family] = nft.CtClient(family), nft.CtServer(family)
	}
	return clients, servers
}()

func (v view) client(family subnet.Family) nft.Field { return clients[v][family] }
func (v view) server(family subnet.Family) nft.Field { return servers[v][family] }

func (v view) port() nft.Field {
	if v == reply {
		return nft.CtServerPort
	}
	return nft.DestPort
}

// own returns the address of the pod that is filtered, and peer that of the other end.
func (v view) own(direction policy.Direction, family subnet.Family) nft.Field {
	if direction == policy.Ingress {
		return v.server(family)
	}
	return v.client(family)
}

func (v view) peer(direction policy.Direction, family subnet.Family) nft.Field {
	if direction == policy.Ingress {
		return v.client(family)
	}
	return v.server(family)
}

// name is like ingress, or egress-reply.
func (v view) name(direction policy.Direction) string {
	return direction.String() + [...]string{"", "-reply"}[v]
}
