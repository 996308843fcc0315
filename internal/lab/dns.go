package lab

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

// DNSPort is where ServeDNS listens.
const DNSPort = 53

// A Zone returns the records that answer a question.
type Zone func(question dnsmessage.Question) []dnsmessage.Resource

// AddressRecord returns an A or an AAAA record.
func AddressRecord(name string, addr netip.Addr, ttl uint32) dnsmessage.Resource {
	header := dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName(name), Class: dnsmessage.ClassINET, TTL: ttl}
	if addr.Is4() {
		return dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: addr.As4()}}
	}
	return dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: addr.As16()}}
}

// AliasRecord returns a CNAME record.
func AliasRecord(name, target string) dnsmessage.Resource {
	header := dnsmessage.ResourceHeader{Name: dnsmessage.MustNewName(name), Class: dnsmessage.ClassINET, TTL: 300}
	return dnsmessage.Resource{Header: header, Body: &dnsmessage.CNAMEResource{CNAME: dnsmessage.MustNewName(target)}}
}

// ServeDNS answers from a zone at some of the host's addresses, over UDP and TCP.
func (h *Host) ServeDNS(zone Zone, addresses ...netip.Addr) {
	h.t.Helper()
	for _, addr := range addresses {
		var (
			tcp *net.TCPListener
			udp *net.UDPConn
		)
		h.Must(func() (err error) {
			if tcp, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, DNSPort))); err == nil {
				udp, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, DNSPort)))
			}
			return err
		})
		h.mu.Lock()
		h.sockets = append(h.sockets, tcp, udp)
		h.mu.Unlock()
		go zone.serveTCP(tcp)
		go zone.serveUDP(udp)
	}
}

func (z Zone) answer(query []byte) []byte {
	var message dnsmessage.Message
	if message.Unpack(query) != nil || len(message.Questions) == 0 {
		return nil
	}
	message.Response, message.RecursionAvailable, message.Answers, message.Additionals = true, true, z(message.Questions[0]), nil
	answer, _ := message.Pack() // The client sees any failure.
	return answer
}

func (z Zone) serveUDP(conn *net.UDPConn) {
	for query := make([]byte, 1<<16); ; {
		n, from, err := conn.ReadFromUDPAddrPort(query)
		if err != nil {
			return
		}
		_, _ = conn.WriteToUDPAddrPort(z.answer(query[:n]), from) // The client sees any failure.
	}
}

func (z Zone) serveTCP(listener *net.TCPListener) {
	for {
		conn, err := listener.AcceptTCP()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			for {
				query, err := readFramed(conn)
				if err != nil || writeFramed(conn, z.answer(query)) != nil {
					return
				}
			}
		}()
	}
}

func readFramed(conn net.Conn) ([]byte, error) {
	var size uint16
	if err := binary.Read(conn, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	message := make([]byte, size)
	_, err := io.ReadFull(conn, message)
	return message, err
}

// writeFramed sends the length in a segment of its own, as some resolvers do.
func writeFramed(conn net.Conn, message []byte) error {
	if err := binary.Write(conn, binary.BigEndian, uint16(len(message))); err != nil {
		return err
	}
	_, err := conn.Write(message)
	return err
}

// LookUp asks a resolver once for a name's addresses in a family. The name ends with a dot.
func (h *Host) LookUp(protocol string, resolver netip.Addr, name string, family Family) ([]netip.Addr, error) {
	conn, err := h.connect(time.Now().Add(attempt()), protocol, netip.AddrPortFrom(resolver, DNSPort).String())
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return LookUpOn(conn, name, family)
}

// LookUpOn is LookUp on a connection that is open.
func LookUpOn(conn net.Conn, name string, family Family) (addresses []netip.Addr, err error) {
	message := dnsmessage.Message{Header: dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true}, Questions: []dnsmessage.Question{
		{Name: dnsmessage.MustNewName(name), Type: [...]dnsmessage.Type{dnsmessage.TypeA, dnsmessage.TypeAAAA}[family], Class: dnsmessage.ClassINET},
	}}
	query, err := message.Pack()
	if err != nil {
		return nil, err
	}
	answer, err := exchange(conn, query)
	if err == nil {
		err = message.Unpack(answer)
	}
	if err != nil {
		return nil, fmt.Errorf("look up %s at %s: %w", name, conn.RemoteAddr(), err)
	}
	for _, record := range message.Answers {
		switch body := record.Body.(type) {
		case *dnsmessage.AResource:
			addresses = append(addresses, netip.AddrFrom4(body.A))
		case *dnsmessage.AAAAResource:
			addresses = append(addresses, netip.AddrFrom16(body.AAAA))
		}
	}
	return addresses, nil
}

func exchange(conn net.Conn, query []byte) ([]byte, error) {
	if _, isTCP := conn.(*net.TCPConn); isTCP {
		if err := writeFramed(conn, query); err != nil {
			return nil, err
		}
		return readFramed(conn)
	}
	if _, err := conn.Write(query); err != nil {
		return nil, err
	}
	answer := make([]byte, 8192)
	n, err := conn.Read(answer)
	return answer[:n], err
}
