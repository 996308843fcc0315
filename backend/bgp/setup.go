package bgp

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"twill/internal/model"
	"twill/subnet"
)

// annotation names the Node's own ASN and Peers, after the annotation prefix.
const annotation = "bgp"

// A setup is all that a speaker depends on.
type setup struct {
	peering
	routerID netip.Addr
	networks subnet.Networks
	// subnets holds what to announce, and addresses the next hops, by family.
	subnets   [2]netip.Prefix
	addresses [2]netip.Addr
	// distant lists the routers that are not on one of the node's links.
	distant               []netip.Addr
	communities           communities
	password              string
	holdTime, restartTime int
}

func (o options) setupFor(node model.Node) (setup, error) {
	s := setup{
		routerID: routerID(node), networks: node.Networks, subnets: node.Subnets,
		addresses:   [2]netip.Addr{node.Underlay[subnet.IPv4].Address, node.Underlay[subnet.IPv6].Address},
		communities: o.communities, holdTime: o.holdTime, restartTime: o.restartTime,
	}
	var err error
	if s.peering, err = o.peeringFor(node); err != nil {
		return setup{}, err
	}
	for _, r := range s.routers {
		if family := subnet.FamilyOf(r.address); !s.addresses[family].IsValid() {
			return setup{}, fmt.Errorf("the node has no %s address to reach the router %s from; add one, or list the router's other address in Peers", family, r.address)
		}
		if _, onLink := node.LinkTo(r.address); !onLink {
			s.distant = append(s.distant, r.address)
		}
	}
	if o.passwordFile != "" {
		if s.password, err = readPassword(o.passwordFile); err != nil {
			return setup{}, fmt.Errorf("Backend.PasswordFile: %w", err)
		}
	}
	return s, nil
}

// holding returns s without the subnets that the node no longer holds.
func (s setup) holding(subnets [2]netip.Prefix) setup {
	for family, held := range subnets {
		if s.subnets[family] != held {
			s.subnets[family] = netip.Prefix{}
		}
	}
	return s
}

func (o options) peeringFor(node model.Node) (peering, error) {
	keys := subnet.ReadKeys("", subnet.TrimByteOrderMark([]byte(node.Annotations[annotation])))
	p := o.overriddenBy(keys)
	err := keys.Err()
	// A misspelt key would leave the node with another rack's router.
	if unknown := keys.Warnings(); err == nil && len(unknown) > 0 {
		err = errors.New(unknown[0])
	}
	switch {
	case err != nil:
		return p, fmt.Errorf("the Node's %q annotation is not in force: %w", annotation, err)
	case p.asn == 0:
		return p, fmt.Errorf("the node has no AS number; set ASN under Backend, or in the Node's %q annotation", annotation)
	case len(p.routers) == 0:
		return p, fmt.Errorf("the node has no router to announce its pods to; set Peers under Backend, or in the Node's %q annotation", annotation)
	}
	return p, nil
}

// routerID returns the node's IPv4 address. Without one, any four bytes do
// that are not zero and differ from node to node (RFC 6286).
func routerID(node model.Node) netip.Addr {
	if underlay := node.Underlay[subnet.IPv4]; underlay.Valid() {
		return underlay.Address
	}
	sum := sha256.Sum256(node.Underlay[subnet.IPv6].Address.AsSlice())
	sum[0] = 1 + sum[0]%126 // Older routers insist on what looks like a host's address.
	return netip.AddrFrom4([4]byte(sum[:4]))
}

// readPassword keeps the file's content out of its errors.
func readPassword(path string) (string, error) {
	// A named pipe must not hold up the agent's loop.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", fmt.Errorf("%w; mount the password's Secret there", err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a file; name the file that holds the password", path)
	}
	text, err := io.ReadAll(io.LimitReader(file, 1024))
	if err != nil {
		return "", err
	}
	password := bytes.TrimSpace(subnet.TrimByteOrderMark(text))
	if len(password) == 0 || len(password) > unix.TCP_MD5SIG_MAXKEYLEN || bytes.ContainsAny(password, "\r\n\x00") {
		return "", fmt.Errorf("%s must hold one line of 1 to %d bytes, in UTF-8: the password and nothing else", path, unix.TCP_MD5SIG_MAXKEYLEN)
	}
	return string(password), nil
}
