package cnistate

import (
	"math"
	"net/netip"
	"os"
	"strings"

	"twill/internal/smallfile"
)

// Networks names the networks that have a store in AddressDir.
func Networks() ([]string, error) { return networksIn(AddressDir) }

func networksIn(dataDir string) (networks []string, err error) {
	entries, err := os.ReadDir(dataDir)
	for _, entry := range entries {
		if entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") {
			networks = append(networks, entry.Name())
		}
	}
	return networks, smallfile.IgnoreAbsent(err)
}

// Reserved returns the owner of each address of a network in AddressDir. It takes no lock.
func Reserved(network string) (map[netip.Addr]ID, error) {
	owners, err := NewAddressStore("", network).Owners()
	reserved := make(map[netip.Addr]ID, len(owners))
	for addr, o := range owners {
		reserved[addr] = o.ID(network)
	}
	return reserved, err
}

// Usage counts a subnet's reserved addresses, in any network, and those that it has
// for pods in all, which stops at math.MaxInt32. What cannot be read is not counted.
func Usage(subnet netip.Prefix) (used, size int) { return usageIn(AddressDir, subnet) }

func usageIn(dataDir string, subnet netip.Prefix) (used, size int) {
	networks, _ := networksIn(dataDir)
	for _, network := range networks {
		addresses, _ := NewAddressStore(dataDir, network).addresses()
		for _, addr := range addresses {
			if subnet.Contains(addr) {
				used++
			}
		}
	}
	hostBits := subnet.Addr().BitLen() - subnet.Bits()
	if hostBits >= 31 {
		return used, math.MaxInt32
	}
	// The first address is the subnet's own, and the second the gateway's.
	size = 1<<hostBits - 2
	if subnet.Addr().Is4() {
		size--
	}
	return used, max(size, 0)
}
