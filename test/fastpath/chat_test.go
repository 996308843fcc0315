package fastpath_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"twill/internal/lab"
)

var began = time.Now()

// promise is how soon any change holds. The programs' clock moves in steps of up to 10 ms.
const promise = time.Second + 20*time.Millisecond

// A chat keeps one connection to an echo server busy, and checks every echo.
type chat struct {
	net.Conn
	t *testing.T
	// size is that of a message.
	size atomic.Int64
	// sent and echoed count messages.
	sent, echoed atomic.Int64
	// lastAnswered is when the latest datagram to be echoed was about to be sent, as a time since began.
	lastAnswered atomic.Int64
	// stop ends the chat, and leaves its connection open.
	stop func()
}

func startChat(t *testing.T, from *lab.Pod, protocol string, to netip.AddrPort) *chat {
	t.Helper()
	return chatOn(t, dial(t, from.Host, protocol, to))
}

func chatOn(t *testing.T, conn net.Conn) *chat {
	c := &chat{Conn: conn, t: t}
	c.size.Store(64)
	var stopping atomic.Bool
	var running sync.WaitGroup
	c.stop = func() { stopping.Store(true); running.Wait() }
	t.Cleanup(func() { stopping.Store(true); _ = conn.Close(); running.Wait() })
	running.Go(func() {
		for echo := make([]byte, 1<<16); !stopping.Load(); time.Sleep(4 * time.Millisecond) {
			if err := c.exchange(echo); err != nil && !stopping.Load() {
				t.Errorf("%s from %s to %s: %v", conn.LocalAddr().Network(), conn.LocalAddr(), conn.RemoteAddr(), err)
				return
			}
		}
	})
	return c
}

func (c *chat) exchange(echo []byte) error {
	message := make([]byte, c.size.Load())
	var seed [32]byte
	copy(seed[:], fmt.Sprint(c.sent.Add(1)))
	_, _ = rand.NewChaCha8(seed).Read(message)
	if c.LocalAddr().Network() == "udp" {
		// A datagram may be lost or late, so only the count of echoes is judged.
		binary.BigEndian.PutUint64(message, uint64(time.Since(began)))
		_, _ = c.Write(message)
		_ = c.SetReadDeadline(time.Now().Add(5 * time.Millisecond))
		for {
			n, err := c.Read(echo)
			if err != nil {
				return nil //nolint:nilerr // The count shows it.
			}
			c.lastAnswered.Store(int64(binary.BigEndian.Uint64(echo)))
			if c.echoed.Add(1); bytes.Equal(echo[:n], message) {
				return nil
			}
		}
	}

	_ = c.SetDeadline(time.Now().Add(lab.Patience))
	if _, err := c.Write(message); err != nil {
		return err
	}
	if _, err := io.ReadFull(c, echo[:len(message)]); err != nil {
		return err
	}
	if !bytes.Equal(echo[:len(message)], message) {
		return errors.New("the echo differs from the message")
	}
	c.echoed.Add(1)
	return nil
}

// waitFast waits until both directions are on the nodes' fast paths.
func (c *chat) waitFast(nodes ...*lab.Node) {
	c.t.Helper()
	waitFast(c.t, c.LocalAddr(), 2, nodes...)
}

// waitEchoes waits for so many more echoes.
func (c *chat) waitEchoes(count int64) {
	c.t.Helper()
	want := c.echoed.Load() + count
	lab.Eventually(c.t, func() error {
		if missing := want - c.echoed.Load(); missing > 0 {
			return fmt.Errorf("%s to %s is %d echoes short of %d", c.LocalAddr(), c.RemoteAddr(), missing, count)
		}
		return nil
	})
}

// waitSilence follows a change to the kernel that stops the chat. No datagram sent
// over a second later may be answered. A busy machine delays the datagrams and this
// call, and neither makes the check stricter.
func (c *chat) waitSilence() {
	c.t.Helper()
	changed := time.Since(began)
	time.Sleep(promise)
	c.waitUnanswered()
	if late := time.Duration(c.lastAnswered.Load()) - changed; late > promise {
		c.t.Errorf("a datagram from %s was answered although it was sent %s after the change", c.LocalAddr(), late)
	}
}

// waitUnanswered waits until a run of datagrams has gone unanswered.
func (c *chat) waitUnanswered() {
	c.t.Helper()
	sent, echoed := c.sent.Load(), c.echoed.Load()
	lab.Eventually(c.t, func() error {
		if now := c.echoed.Load(); now != echoed {
			sent, echoed = c.sent.Load(), now
		}
		if c.sent.Load() < sent+50 {
			return fmt.Errorf("%s still gets echoes from %s", c.LocalAddr(), c.RemoteAddr())
		}
		return nil
	})
}

// wantNoLoss ends the chat, and checks that every message was echoed.
func (c *chat) wantNoLoss() {
	c.t.Helper()
	c.stop()
	_ = c.SetReadDeadline(time.Now().Add(lab.Patience / 6))
	for late := make([]byte, 1<<16); c.echoed.Load() < c.sent.Load(); c.echoed.Add(1) {
		if _, err := c.Read(late); err != nil {
			if errors.Is(err, os.ErrDeadlineExceeded) {
				err = errors.New("lost")
			}
			c.t.Errorf("%d of %d messages from %s: %v", c.sent.Load()-c.echoed.Load(), c.sent.Load(), c.LocalAddr(), err)
			return
		}
	}
}

// startChats starts a chat over each protocol to each address.
func startChats(t *testing.T, from *lab.Pod, to ...netip.AddrPort) []*chat {
	t.Helper()
	var chats []*chat
	for _, address := range to {
		for _, protocol := range lab.Protocols {
			chats = append(chats, startChat(t, from, protocol, address))
		}
	}
	return chats
}

func waitAllFast(chats []*chat, nodes ...*lab.Node) {
	for _, c := range chats {
		c.t.Helper()
		c.waitFast(nodes...)
	}
}
