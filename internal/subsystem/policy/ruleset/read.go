package ruleset

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// Drops counts the packets that were dropped or, in audit mode, would have been.
type Drops struct {
	Ingress uint64 `json:"ingress"`
	Egress  uint64 `json:"egress"`
	// Forged counts those whose source was not the sender's.
	Forged uint64 `json:"forged"`
}

// ReadTotal returns the node's counts, which outlast pods and restarts.
func ReadTotal(conn *nft.Conn) (Drops, error) {
	counters, inetErr := conn.Counters(InetTable)
	bridgeCounters, bridgeErr := conn.Counters(BridgeTable)
	return Drops{
		Ingress: counters[dropCounter(policy.Ingress)].Packets,
		Egress:  counters[dropCounter(policy.Egress)].Packets,
		Forged:  bridgeCounters[forgeries].Packets + counters[forgeries].Packets,
	}, errors.Join(inetErr, bridgeErr)
}

// ReadDrops returns the node's counts, and those of each endpoint in turn.
func ReadDrops(conn *nft.Conn, endpoints []policy.Endpoint) (total Drops, each []Drops, err error) {
	total, totalErr := ReadTotal(conn)
	byPort, portErr := conn.Elements(BridgeTable, forgeries)
	ingress, ingressErr := readFamilies(conn, InetTable, dropCounter(policy.Ingress))
	egress, egressErr := readFamilies(conn, InetTable, dropCounter(policy.Egress))
	for _, endpoint := range endpoints {
		drops := Drops{Forged: byPort[nft.Key(nft.Name(endpoint.PortName))].Packets}
		for _, addr := range endpoint.Addresses {
			drops.Ingress += ingress[addressKey(addr)].Packets
			drops.Egress += egress[addressKey(addr)].Packets
		}
		each = append(each, drops)
	}
	return total, each, errors.Join(totalErr, portErr, ingressErr, egressErr)
}

// ReadDeparted returns the addresses that the kernel ties to a port which no
// longer holds them: their pods left while no agent was running.
func ReadDeparted(conn *nft.Conn, subnets [2]netip.Prefix, attachments []policy.Attachment) ([]netip.Addr, error) {
	taken, takenErr := readFamilies(conn, BridgeTable, addressSet)
	bound, boundErr := readFamilies(conn, BridgeTable, portAddressSet)
	if len(bound) == 0 {
		return nil, boundErr
	}
	var departed []netip.Addr
	for element := range taken {
		addr := element.Addr()
		if own := subnets[subnet.FamilyOf(addr)]; !own.Contains(addr) || addr == subnet.Gateway(own).Addr() {
			continue
		}
		wasBound := func(port string) bool { _, found := bound[bindingKey(port, addr)]; return found }
		if !slices.ContainsFunc(attachments, func(a policy.Attachment) bool { return wasBound(a.PortName) }) {
			departed = append(departed, addr)
		}
	}
	return departed, errors.Join(takenErr, boundErr)
}

// ReadPorts returns a test for the ports that the kernel has rules for, or nil if it has no bridge table.
func ReadPorts(conn *nft.Conn) (has func(port string) bool, err error) {
	ports, err := conn.Elements(BridgeTable, portSet)
	if ports == nil {
		return nil, err
	}
	return func(port string) bool { _, found := ports[nft.Key(nft.Name(port))]; return found }, err
}

// readFamilies returns the elements of a set's twins together.
func readFamilies(conn *nft.Conn, table nft.ID, set string) (map[nft.Element]nft.Tally, error) {
	all := map[nft.Element]nft.Tally{}
	for _, family := range subnet.Families {
		elements, err := conn.Elements(table, inFamily(set, family))
		if err != nil {
			return nil, err
		}
		maps.Copy(all, elements)
	}
	return all, nil
}
