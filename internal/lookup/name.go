package lookup

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const pods, services = "pods", "services"

var (
	resourceOf = map[string]string{"po": pods, "pod": pods, pods: pods, "svc": services, "service": services, services: services}
	validName  = regexp.MustCompile(`^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$`)
)

type objectName struct{ resource, namespace, name string }

func (n objectName) String() string { return n.namespace + "/" + n.name }

func (n objectName) path() string {
	return "/api/v1/namespaces/" + n.namespace + "/" + n.resource + "/" + n.name
}

// readName returns what a name may stand for, in the order in which to try.
func readName(text, namespace string, orService bool) (names []objectName) {
	namespace = cmp.Or(namespace, "default")
	switch parts := strings.Split(strings.ToLower(text), "/"); len(parts) {
	case 1:
		names = []objectName{{pods, namespace, parts[0]}, {services, namespace, parts[0]}}
		// A Service's name in DNS: NAME.NAMESPACE[.svc[.DOMAIN]].
		if labels := strings.Split(parts[0], "."); len(labels) == 2 || len(labels) > 2 && labels[2] == "svc" {
			names = append(names, objectName{services, labels[1], labels[0]})
		}
	case 2:
		names = []objectName{{resourceOf[parts[0]], namespace, parts[1]}, {pods, parts[0], parts[1]}, {services, parts[0], parts[1]}}
	case 3:
		names = []objectName{{resourceOf[parts[0]], parts[1], parts[2]}}
	}
	return slices.DeleteFunc(names, func(n objectName) bool {
		return n.resource == "" || n.resource == services && !orService || !validName.MatchString(n.namespace) || !validName.MatchString(n.name)
	})
}

// A Port is a protocol and its port, or ICMP.
type Port struct {
	// Protocol is tcp, udp, sctp or icmp.
	Protocol string `json:"protocol"`
	Number   uint16 `json:"number,omitempty"`
}

// ICMP is the port of a ping.
var ICMP = Port{Protocol: "icmp"}

// ParsePort reads a port like 80, 53/udp or icmp. An empty one is ICMP.
func ParsePort(text string) (Port, error) {
	digits, protocol, _ := strings.Cut(strings.ToLower(text), "/")
	if text == "" || digits == ICMP.Protocol && protocol == "" {
		return ICMP, nil
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	if protocol = cmp.Or(protocol, "tcp"); err != nil || number == 0 || !slices.Contains([]string{"tcp", "udp", "sctp"}, protocol) {
		return Port{}, fmt.Errorf("%q is not a port; write it like 80, 53/udp, 9000/sctp or icmp", text)
	}
	return Port{protocol, uint16(number)}, nil
}

func (p Port) String() string {
	if p == ICMP {
		return p.Protocol
	}
	return fmt.Sprintf("%d/%s", p.Number, p.Protocol)
}
