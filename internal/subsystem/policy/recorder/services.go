package recorder

import (
	"fmt"
	"net/netip"

	"twill/internal/kubeapi"
	"twill/internal/kubewatch"
)

// A service is the ways by which a Service is reached.
type service struct {
	addresses []netip.Addr
	// ports holds the Service's own port, by node port.
	ports map[uint16]uint16
}

var serviceKind = &kubewatch.Kind[service]{Path: "/api/v1/services", Decode: decodeService}

func decodeService(object kubeapi.Object) *service {
	// Field numbers, from k8s.io/api/core/v1/generated.proto.
	const specPorts, specExternalIPs, specClusterIPs, portPort, portNodePort, statusBalancer, balancerIngress, ingressIP = 1, 5, 18, 3, 5, 1, 1, 1
	s := &service{ports: map[uint16]uint16{}}
	add := func(text kubeapi.Message) {
		if addr, err := netip.ParseAddr(string(text)); err == nil {
			s.addresses = append(s.addresses, addr)
		}
	}
	for field, value := range object.Spec().Fields() {
		switch {
		case field == specClusterIPs, field == specExternalIPs:
			add(value)
		case field == specPorts && value.Int(portNodePort) != 0:
			s.ports[uint16(value.Int(portNodePort))] = uint16(value.Int(portPort))
		}
	}
	for ingress := range object.Status().Get(statusBalancer).All(balancerIngress) {
		add(ingress.Get(ingressIP))
	}
	return s
}

// services names Services by their addresses and node ports.
type services struct {
	watch      *kubewatch.Subscription[service]
	err        error
	byAddress  map[netip.Addr]string
	byNodePort map[uint16]string
}

func (s *services) update() {
	if s.byAddress == nil {
		s.byAddress, s.byNodePort = map[netip.Addr]string{}, map[uint16]string{}
	}
	update := s.watch.Take()
	s.err = listError(update.Listed, update.Stale)
	for name, changed := range update.Changed {
		if changed == nil {
			continue // Its connections outlast it.
		}
		for _, addr := range changed.addresses {
			s.byAddress[addr] = name
		}
		for nodePort, port := range changed.ports {
			s.byNodePort[nodePort] = fmt.Sprint(name, ":", port)
		}
	}
}

// name returns NAMESPACE/NAME:PORT, or nothing. onNode says that the address is a node's.
func (s *services) name(asked netip.AddrPort, onNode bool) string {
	if name := s.byNodePort[asked.Port()]; onNode && name != "" {
		return name
	}
	if name := s.byAddress[asked.Addr()]; name != "" {
		return fmt.Sprint(name, ":", asked.Port())
	}
	return ""
}
