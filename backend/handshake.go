package backend

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/status"
)

// Handshakes is an encrypting backend's section of the status, oldest first.
const Handshakes = status.Section[[]Handshake]("handshakes")

// A Handshake is the last one with a peer on one device.
type Handshake struct {
	Peer   string `json:"peer"`
	Device string `json:"device"`
	// Time is zero if there has been none.
	Time time.Time `json:"time,omitzero"`
}

// ReportHandshakes returns the section, its rows, and a metric that is named for the protocol.
func ReportHandshakes(protocol string, handshakes []Handshake) (status.Report, error) {
	slices.SortFunc(handshakes, func(a, b Handshake) int {
		return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.Device, b.Device))
	})
	report, err := Handshakes.Report(handshakes)
	for _, h := range handshakes {
		age, seconds := "none", 0
		if !h.Time.IsZero() {
			age, seconds = time.Since(h.Time).Round(time.Second).String()+" ago", int(h.Time.Unix())
		}
		report.Rows = append(report.Rows, status.Row{List: "Last handshakes", Text: h.Peer + "\t" + h.Device + "\t" + age})
		report.Metrics = append(report.Metrics, status.Gauge(protocol+"_last_handshake_timestamp_seconds",
			"When the last handshake with a peer was, or 0.", seconds, "peer", h.Peer, "device", h.Device))
	}
	return report, err
}

// Probe sends a datagram of zeros to a peer through a device, wherever the routes lead.
// A failure shows at the other end, or as no handshake.
func Probe(device string, pods netip.Prefix, size int) {
	const discardPort = 9
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = unix.BindToDevice(int(fd), device) })
	}}
	if conn, err := dialer.Dial("udp", netip.AddrPortFrom(pods.Addr(), discardPort).String()); err == nil {
		_, _ = conn.Write(make([]byte, size))
		_ = conn.Close()
	}
}
