package udp

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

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
	local  netip.AddrPort
	device tun.Device
	socket *socket
	peers  *peerTable

	failed  atomic.Bool
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// startProxy runs a proxy until ctx ends. If it ends sooner, as when the device
// is deleted, it says so on stopped.
func startProxy(ctx context.Context, local netip.AddrPort, peers *peerTable, stopped chan<- struct{}) (*proxy, error) {
	socket, err := listen(local)
	if err != nil {
		return nil, err
	}
	device, err := attach()
	if err != nil {
		_ = socket.conn.Close()
		return nil, err
	}
	p := &proxy{local: local, device: device, socket: socket, peers: peers}
	ctx, p.cancel = context.WithCancel(ctx)
	p.running.Go(func() {
		<-ctx.Done()
		_, _ = device.Close(), socket.conn.Close()
	})
	for _, forward := range []func(){p.forwardToPeers, p.forwardToPods} {
		p.running.Go(func() {
			forward()
			p.failed.Store(true)
			select {
			case stopped <- struct{}{}:
			default:
			}
		})
	}
	return p, nil
}

// stop returns once the device and the port are free.
func (p *proxy) stop() {
	p.cancel()
	p.running.Wait()
}

// makeBuffers returns buffers that each hold the largest packet. Only the pages
// that packets reach take up memory.
func makeBuffers(count int) [][]byte {
	const size = headroom + maxPacket
	return slices.Collect(slices.Chunk(make([]byte, count*size), size))
}

func (p *proxy) forwardToPeers() {
	// Every read needs room for a whole batch of segments.
	buffers := makeBuffers(gatherLimit + p.device.BatchSize())
	sizes, packets := make([]int, len(buffers)), make([][]byte, len(buffers))
	hasMore := readiness(p.device)
	for {
		count := 0
		for count == 0 || count < gatherLimit && hasMore() {
			read, err := p.device.Read(buffers[count:], sizes[count:], 0)
			if deviceGone(err) {
				return
			}
			count += read
		}
		for i := range count {
			packets[i] = buffers[i][:sizes[i]]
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

func (p *proxy) forwardToPods() {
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
	for p.socket.receive(queue) == nil {
		flush()
	}
}

// deviceGone tells the end of the device from one packet that package tun could not split.
func deviceGone(err error) bool {
	_, ofFile := errors.AsType[*fs.PathError](err)
	return ofFile || errors.Is(err, fs.ErrClosed)
}
