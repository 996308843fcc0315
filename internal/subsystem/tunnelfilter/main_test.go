package tunnelfilter

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab/sandbox"
	"twill/internal/model"
	"twill/subnet"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix

	exampleNode = model.Node{
		Networks: subnet.Networks{prefix("10.244.0.0/16")},
		Subnets:  [2]netip.Prefix{prefix("10.244.1.0/24")},
		Underlay: [2]model.Underlay{{Interface: "eth0", Index: 2, Address: addr("192.168.0.1"), Public: addr("192.168.0.1")}},
	}
	examplePeer = subnet.Lease{Name: "peer", Endpoints: [2]subnet.Endpoint{{Subnet: prefix("10.244.2.0/24"), PublicIP: addr("192.168.0.2")}}}
	vxlan       = model.Tunnel{Device: "flannel.1", Protocol: unix.IPPROTO_UDP, Port: 8472, VXLAN: true, VNI: 1}
)
