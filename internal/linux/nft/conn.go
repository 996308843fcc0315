package nft

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// requestBuffer must hold a whole transaction. It is a limit, and takes no memory by itself.
	requestBuffer = 512 << 20
	// replyTimeout ends the wait for an answer that the kernel left out.
	replyTimeout = time.Minute
)

// A Conn is a process's way to nftables, in the network namespace that it was
// opened in. It is safe for concurrent use, and serves one request at a time.
type Conn struct {
	mu       sync.Mutex
	requests *nftables.Conn
	socket   *netlink.Conn
	// dedicated is closed with this Conn.
	dedicated []*Conn

	*watcher
}

// Open connects to nftables. Changes by others are noticed while Run runs.
func Open() (*Conn, error) { return dial(&watcher{}) }

// OpenUnwatched is Open for a process that only writes and reads, and never calls Run.
func OpenUnwatched() (*Conn, error) { return dial(nil) }

// Dedicated returns a Conn with a socket of its own, for transactions that others
// should not wait for. It shares c's events, and is closed with c.
func (c *Conn) Dedicated() (*Conn, error) {
	dedicated, err := dial(c.watcher)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dedicated = append(c.dedicated, dedicated)
	return dedicated, nil
}

func dial(events *watcher) (*Conn, error) {
	c := &Conn{watcher: events}
	var err error
	c.requests, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		c.socket = socket
		return errors.Join(socket.SetReadBuffer(requestBuffer), socket.SetWriteBuffer(requestBuffer), socket.SetOption(netlink.CapAcknowledge, true))
	}))
	if err == nil && events != nil {
		if err = c.listen(c.socket); err != nil {
			err = errors.Join(err, c.socket.Close())
		}
	}
	if err != nil {
		return nil, fmt.Errorf("connect to nftables: %w; twill needs CAP_NET_ADMIN and the kernel's nf_tables module", err)
	}
	return c, nil
}

// Close ends the connection, and leaves every table as it is.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.requests.CloseLasting()
	if c.watcher != nil {
		err = errors.Join(err, c.events.Close())
	}
	for _, dedicated := range c.dedicated {
		err = errors.Join(err, dedicated.requests.CloseLasting())
	}
	return err
}

// Do lends out the library's connection, for the tables of other programs.
// What it changes counts as our own change.
func (c *Conn) Do(use func(*nftables.Conn) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.socket.SetReadDeadline(time.Now().Add(replyTimeout)); err != nil {
		return err
	}
	err := use(c.requests)
	if err != nil {
		c.discardReplies()
	}
	return err
}

// discardReplies drops what a failed request left unread, which the next
// would take for its own answer.
func (c *Conn) discardReplies() {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) { // It fails only once the socket is closed.
		for err == nil || errors.Is(err, unix.ENOBUFS) {
			_, _, err = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_DONTWAIT)
		}
	})
}

func (c *Conn) transact(id ID, write func(*transaction)) error {
	return c.Do(func(conn *nftables.Conn) error {
		buffer := buffers.Get().(*[]byte)
		tx := &transaction{batch: batch{data: (*buffer)[:0]}, conn: conn, table: id.table()}
		defer func() {
			*buffer = tx.data
			buffers.Put(buffer)
		}()
		if write(tx); tx.err != nil {
			return tx.err
		}
		return tx.send(c.socket)
	})
}

// Delete removes a table, if there is one.
func (c *Conn) Delete(id ID) error {
	if exists, err := c.Exists(id); err != nil || !exists {
		return err
	}
	// The rules go first: a packet that is still on its way through them would
	// find a deleted map empty.
	if err := c.transact(id, (*transaction).flushTable); err != nil {
		return err
	}
	return c.transact(id, (*transaction).deleteTable)
}
