package policy

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"unicode"

	"twill/subnet"
)

// A Query asks about a connection, in the words of a command line.
type Query struct {
	// Source and Destination are each an address, or a pod as namespace/name.
	// Destination may also be a domain name.
	Source      string `json:"source"`
	Destination string `json:"destination"`
	// Port is like 80, 53/udp or icmp.
	Port string `json:"port"`
}

// A Connection is what policies see of one: its destination is the one after a
// Service's translation, and its source the one before masquerading.
type Connection struct {
	Source, Destination netip.Addr
	Protocol            Protocol
	Port                uint16
	// Name is the domain name that the source looked up, if that is given. Destination
	// is then the unspecified address, unless the node knows what the answer was.
	Name string
}

// Resolve turns a query into a connection. Two pods are taken to speak the
// first family that they share.
func (c *Cluster) Resolve(query Query) (Connection, error) {
	protocol, port, err := parsePort(query.Port)
	if err != nil {
		return Connection{}, err
	}
	sources, err := c.addressesOf(query.Source)
	if err != nil {
		return Connection{}, err
	}
	if name, isName := domainName(query.Destination); isName {
		return c.resolveName(sources, Connection{Protocol: protocol, Port: port, Name: name}), nil
	}
	destinations, err := c.addressesOf(query.Destination)
	if err != nil {
		return Connection{}, err
	}
	for _, source := range sources {
		for _, destination := range destinations {
			if subnet.FamilyOf(source) == subnet.FamilyOf(destination) {
				return Connection{Source: source, Destination: destination, Protocol: protocol, Port: port}, nil
			}
		}
	}
	return Connection{}, fmt.Errorf("%s and %s have no IP version in common; give two addresses of one", query.Source, query.Destination)
}

// domainName tells a name from an address, and from a pod's name that lacks its namespace.
func domainName(text string) (name string, isName bool) {
	name, valid := CanonicalName(text)
	dot := strings.LastIndexByte(name, '.')
	return name, valid && dot > 0 && strings.ContainsFunc(name[dot:], unicode.IsLetter)
}

func (c *Cluster) resolveName(sources []netip.Addr, connection Connection) Connection {
	for _, source := range sources {
		if answer, found := c.findAnswer(source, func(a Answer) bool { return a.Name == connection.Name && a.Addr.Is4() == source.Is4() }); found {
			connection.Source, connection.Destination = source, answer.Addr
			return connection
		}
	}
	connection.Source, connection.Destination = sources[0], netip.IPv6Unspecified()
	if sources[0].Is4() {
		connection.Destination = netip.IPv4Unspecified()
	}
	return connection
}

func parsePort(text string) (Protocol, uint16, error) {
	if protocol, _ := parseProtocol(text); protocol == ICMP {
		return ICMP, 0, nil
	}
	digits, name, _ := strings.Cut(text, "/")
	number, err := strconv.ParseUint(digits, 10, 16)
	protocol, known := parseProtocol(name)
	if err != nil || number == 0 || !known || protocol == ICMP {
		return 0, 0, fmt.Errorf("%q is not a port; write it like 80, 53/udp, 9000/sctp or icmp", text)
	}
	return protocol, uint16(number), nil
}

func checkEnd(text string) error {
	if _, err := netip.ParseAddr(text); err != nil && !strings.Contains(text, "/") {
		return fmt.Errorf("%q is neither an address nor a pod; write a pod as NAMESPACE/NAME", text)
	}
	return nil
}

func (c *Cluster) addressesOf(text string) ([]netip.Addr, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return []netip.Addr{addr.Unmap().WithZone("")}, nil
	}
	if err := checkEnd(text); err != nil {
		return nil, err
	}
	namespace, name, _ := strings.Cut(text, "/")
	pod := c.pods[namespace][name]
	if pod == nil || len(pod.Addresses) == 0 {
		return nil, fmt.Errorf("no running pod %q has an address of its own; check the name, or give an address", text)
	}
	return pod.Addresses, nil
}
