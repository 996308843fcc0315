// Package status is what the agent reports about its node, as `twill status`,
// `twill doctor` and the metrics read it.
package status

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"slices"

	"twill/internal/cnistate"
	"twill/internal/control"
	"twill/internal/journal"
	"twill/internal/model"
	"twill/subnet"
)

// Endpoint asks the running agent.
var Endpoint = control.Endpoint[Request, Status]("/status")

// A Request says how much is wanted.
type Request struct {
	// Peers asks for each peer, which costs as much as the cluster is large.
	Peers bool
}

// Status is the state of a node. It holds no secret. Until the node has a lease,
// most of it is empty.
type Status struct {
	Version string `json:"version"`
	Node    string `json:"node"`
	// Store is Kubernetes or Etcd.
	Store string `json:"store"`
	// Unready says why the node has not converged. It is empty when it has.
	Unready  string            `json:"unready,omitempty"`
	Problems []journal.Problem `json:"problems"`
	// ProblemsRaised counts all that there have been.
	ProblemsRaised uint64 `json:"problemsRaised"`

	Networks subnet.Networks `json:"networks"`
	Subnets  []Subnet        `json:"subnets"`
	Underlay []Underlay      `json:"underlay"`
	Backend  string          `json:"backend"`
	MTU      int             `json:"mtu"`
	Tunnels  []model.Tunnel  `json:"tunnels"`
	// ReceiveMTU is the most that pods accept. During a change it may be more than MTU.
	ReceiveMTU int `json:"receiveMTU"`

	// Sections holds the subsystems' details, and Rows what they say to people.
	Sections map[string]json.RawMessage `json:"-"`
	Rows     []Row                      `json:"rows,omitempty"`

	// PeerCounts counts each peer once in each family.
	PeerCounts map[PeerState]int `json:"peerCounts"`
	// WindowsPeers counts those of them that run Windows, and are not skipped.
	WindowsPeers int `json:"windowsPeers,omitempty"`
	// Peers has those with a problem first, and is then sorted by name.
	Peers []Peer `json:"peers"`

	Repairs      []journal.Repair  `json:"repairs"`
	RepairTotals map[string]uint64 `json:"repairTotals"`
}

// The stores.
const (
	Kubernetes = "kubernetes"
	Etcd       = "etcd"
)

// A Subnet is one of the node's own, with how many of its addresses pods hold.
type Subnet struct {
	Range netip.Prefix `json:"range"`
	Used  int          `json:"used"`
	Size  int          `json:"size"`
}

// Usage says how many of the addresses pods hold.
func (s Subnet) Usage() string {
	if s.Size == math.MaxInt32 { // Too many to count.
		return fmt.Sprintf("%d of its addresses in use", s.Used)
	}
	return fmt.Sprintf("%d of %d addresses in use", s.Used, s.Size)
}

// An Underlay is the node's way to its peers in one family.
type Underlay struct {
	Family subnet.Family `json:"family"`
	model.Underlay
}

// PeerState is what became of a peer's lease.
type PeerState string

// The states of a peer.
const (
	// Programmed has all its entries in the kernel, and Pending has not.
	Programmed PeerState = "programmed"
	Pending    PeerState = "pending"
	// Skipped has a lease that is invalid, or lost a claim to another's.
	Skipped PeerState = "skipped"
)

// A Peer is another node, in one family.
type Peer struct {
	Name    string        `json:"name"`
	Family  subnet.Family `json:"family"`
	Subnet  netip.Prefix  `json:"subnet"`
	Address netip.Addr    `json:"address"`
	State   PeerState     `json:"state"`
	Problem string        `json:"problem,omitempty"`
	Windows bool          `json:"windows,omitempty"`
}

// SortPeers puts peers with a problem first, and the rest in order of name.
func SortPeers(list []Peer) {
	slices.SortFunc(list, func(a, b Peer) int {
		return cmp.Or(order(a.State == Programmed, b.State == Programmed), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Family, b.Family))
	})
}

// SubnetOf counts the addresses that pods hold in a subnet, on any CNI network.
func SubnetOf(own netip.Prefix) Subnet {
	used, size := cnistate.Usage(own)
	return Subnet{Range: own, Used: used, Size: size}
}
