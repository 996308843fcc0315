package udp

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.zx2c4.com/wireguard/tun"

	"twill/subnet"
)

const (
	// maxPacket is the most that one IP packet, or one offloaded run of them, holds.
	maxPacket = 1<<16 - 1
	// headroom is for the virtio header that package tun puts before a packet.
	headroom = 16
	// gatherLimit is how many waiting packets are taken to be sent together.
	// None is ever held back for others to come.
	gatherLimit = 32
)

// A proxy moves packets between the device and the socket, with a goroutine
// for each direction. Like any router, it drops what it cannot deliver.
type proxy struct {
	device tun.Device
	socket *socket
	peers  *peerTable
}

// runProxy calls started once packets can pass, and returns when ctx ends or the
// device is deleted. The device and the port are free by then.
func runProxy(ctx context.Context, local netip.AddrPort, peers *peerTable, started func()) error {
	socket, err := listen(local)
	if err != nil {
		return err
	}
	device, err := attach()
	if err != nil {
		_ = socket.conn.Close()
		return err
	}
	p := &proxy{device: device, socket: socket, peers: peers}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(p.forwardToPeers)
	group.Go(p.forwardToPods)
	started()
	<-ctx.Done()
	_, _ = device.Close(), socket.conn.Close()
	return group.Wait()
}

// makeBuffers returns buffers that each hold the largest packet. Only the pages
// that packets reach take up memory.
func makeBuffers(count int) [][]byte {
	const size = headroom + maxPacket
	return slices.Collect(slices.Chunk(make([]byte, count*size), size))
}

func (p *proxy) forwardToPeers() error {
	// Every read needs room for a whole batch of segments.
	buffers := makeBuffers(gatherLimit + p.device.BatchSize())
	sizes, packets := make([]int, len(buffers)), make([][]byte, len(buffers))
	hasMore := readiness(p.device)
	for {
		count := 0
		for count == 0 || count < gatherLimit && hasMore() {
			read, err := p.device.Read(buffers[count:], sizes[count:], 0)
			if deviceGone(err) {
				return fmt.Errorf("reading from %s: %w", deviceName, err)
			}
			count += read
		}
		for i := range count {
			packets[i] = buffers[i][:sizes[i]]
			mendZeroChecksum(packets[i])
		}
		for rest := packets[:count]; len(rest) > 0; {
			length, remote := p.peers.nextRun(rest)
			if remote.IsValid() {
				p.socket.send(rest[:length], remote)
			}
			rest = rest[length:]
		}
	}
}

func (p *proxy) forwardToPods() error {
	// Each packet gets a whole buffer, because the device appends to it the
	// packets that follow it in its flow.
	buffers := makeBuffers(p.device.BatchSize())
	batch := make([][]byte, 0, len(buffers))
	flush := func() {
		_, _ = p.device.Write(batch, headroom) // The kernel refuses what is not IP.
		batch = batch[:0]
	}
	queue := func(packet []byte) {
		if len(packet) < subnet.IPv4.HeaderLen() {
			return
		}
		if batch = append(batch, append(buffers[len(batch)][:headroom], packet...)); len(batch) == len(buffers) {
			flush()
		}
	}
	for {
		if err := p.socket.receive(queue); err != nil {
			return err
		}
		flush()
	}
}

// deviceGone tells the end of the device from one packet that package tun could not split.
func deviceGone(err error) bool {
	_, ofFile := errors.AsType[*fs.PathError](err)
	return ofFile || errors.Is(err, fs.ErrClosed)
}
