package tuning

import (
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// linkSettings are the settings of an interface to change; a zero one is left
// alone. It is also the form in which the reference plugin saves the old ones.
type linkSettings struct {
	MAC      string `json:"mac,omitempty"`
	Promisc  *bool  `json:"promisc,omitempty"`
	MTU      int    `json:"mtu,omitempty"`
	Allmulti *bool  `json:"allmulti,omitempty"`
	TxQLen   *int   `json:"txQLen,omitempty"`
}

// current returns what a link has in place of each setting.
func (s linkSettings) current(link netlink.Link) linkSettings {
	attrs := link.Attrs()
	if s.MAC != "" {
		s.MAC = attrs.HardwareAddr.String()
	}
	if s.Promisc != nil {
		s.Promisc = new(attrs.RawFlags&unix.IFF_PROMISC != 0)
	}
	if s.MTU != 0 {
		s.MTU = attrs.MTU
	}
	if s.Allmulti != nil {
		s.Allmulti = new(attrs.RawFlags&unix.IFF_ALLMULTI != 0)
	}
	if s.TxQLen != nil {
		s.TxQLen = new(attrs.TxQLen)
	}
	return s
}

func (s linkSettings) String() string {
	var words []string
	if s.MAC != "" {
		words = append(words, "mac "+s.MAC)
	}
	if s.Promisc != nil {
		words = append(words, fmt.Sprint("promisc ", *s.Promisc))
	}
	if s.MTU != 0 {
		words = append(words, fmt.Sprint("mtu ", s.MTU))
	}
	if s.Allmulti != nil {
		words = append(words, fmt.Sprint("allmulti ", *s.Allmulti))
	}
	if s.TxQLen != nil {
		words = append(words, fmt.Sprint("txQLen ", *s.TxQLen))
	}
	return strings.Join(words, ", ")
}

func (s linkSettings) apply(pod *netlink.Handle, link netlink.Link) error {
	toggle := func(setting *bool, on, off func(netlink.Link) error) error {
		switch {
		case setting == nil:
			return nil
		case *setting:
			return on(link)
		default:
			return off(link)
		}
	}
	errs := []error{
		toggle(s.Promisc, pod.SetPromiscOn, pod.SetPromiscOff),
		toggle(s.Allmulti, pod.LinkSetAllmulticastOn, pod.LinkSetAllmulticastOff),
	}
	if mac, err := net.ParseMAC(s.MAC); err == nil {
		errs = append(errs, pod.LinkSetHardwareAddr(link, mac))
	}
	if s.MTU != 0 {
		errs = append(errs, pod.LinkSetMTU(link, s.MTU))
	}
	if s.TxQLen != nil {
		errs = append(errs, pod.LinkSetTxQLen(link, *s.TxQLen))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("set %s on the pod's interface %s: %w", s, link.Attrs().Name, err)
	}
	return nil
}
