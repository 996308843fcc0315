package model

import (
	"net/netip"

	"twill/internal/linux/kernel"
)

// A Pod names a pod. It is zero outside Kubernetes, and while the pod is not identified.
type Pod struct {
	Namespace, Name, UID string
}

// An Endpoint is one interface of a local pod.
type Endpoint struct {
	// Port and PortName are the index and name of the node's end of its veth pair.
	Port     int
	PortName string
	// Bridge and BridgeIndex are those of the bridge that the port is on.
	Bridge      string
	BridgeIndex int
	// MAC and Addresses are those of the pod's end. Addresses has the global ones,
	// in the node's subnets or not, and Subnets the prefix that each was given with.
	MAC       kernel.MAC
	Addresses []netip.Addr
	Subnets   []netip.Prefix
	Pod       Pod
	// Recorded says that twill's plugin attached it, and Cached that the runtime's
	// cache describes it. With neither, MAC and Addresses are what the pod's interface shows.
	Recorded, Cached bool
	// Routed says that the record has the bridge as the pod's gateway.
	Routed bool
}

// Endpoints is the table of local pods. It never changes; a later reading is a new one.
type Endpoints struct {
	// List is in the order of the ports' indexes.
	List []Endpoint
}
