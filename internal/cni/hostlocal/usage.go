package hostlocal

import (
	"math"
	"net/netip"
	"os"
	"path/filepath"

	"twill/internal/cnistate"
)

// Reserved returns the owner of each address in a network's store. An empty
// dataDir means the default. It takes no lock and writes nothing.
func Reserved(dataDir, network string) (map[netip.Addr]cnistate.ID, error) {
	owners, err := newStore(dataDir, network).owners()
	reserved := make(map[netip.Addr]cnistate.ID, len(owners))
	for addr, o := range owners {
		reserved[addr] = o.id(network)
	}
	return reserved, err
}

// Usage counts the reserved addresses of a subnet, and those that it has for
// pods in all, which stops at math.MaxInt32.
func Usage(dataDir, network string, subnet netip.Prefix) (used, size int, err error) {
	reserved, err := Reserved(dataDir, network)
	for addr := range reserved {
		if subnet.Contains(addr) {
			used++
		}
	}
	hostBits := subnet.Addr().BitLen() - subnet.Bits()
	if hostBits >= 31 {
		return used, math.MaxInt32, err
	}
	// The first address is the subnet's own, and the second the gateway's.
	size = 1<<hostBits - 2
	if subnet.Addr().Is4() {
		size--
	}
	return used, max(size, 0), err
}

// RemoveIndex deletes what twill keeps beside the reference plugin's files in
// dataDir. Either plugin can still free every address.
func RemoveIndex(dataDir string) error { return os.RemoveAll(filepath.Join(dataDir, claimsFolder)) }
