package nft

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// requestBuffer must hold a whole transaction, and then all its
	// acknowledgements. It is a limit, and takes no memory by itself.
	requestBuffer = 512 << 20
	// replyTimeout ends the wait for an acknowledgement that the kernel left out.
	// It covers the request too, during which the kernel may load modules.
	replyTimeout = time.Minute
)

// A Conn is a process's way to nftables, in the network namespace that it was
// opened in. All tables share it. It is safe for concurrent use.
type Conn struct {
	mu       sync.Mutex
	requests *nftables.Conn
	socket   *netlink.Conn

	watcher
}

// Open connects to nftables. Changes by others are noticed while Run runs.
func Open() (*Conn, error) {
	c := &Conn{}
	var err error
	c.requests, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		c.socket = socket
		return errors.Join(socket.SetReadBuffer(requestBuffer), socket.SetWriteBuffer(requestBuffer), socket.SetOption(netlink.CapAcknowledge, true))
	}))
	if err == nil {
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
func (c *Conn) Close() error { return errors.Join(c.events.Close(), c.requests.CloseLasting()) }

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
		tx := &transaction{conn: conn, table: id.table()}
		if write(tx); tx.err != nil {
			// The library cannot forget a batch, so have the kernel refuse it.
			conn.CreateTable(tx.table)
			conn.CreateTable(tx.table)
		}
		return firstLine(errors.Join(tx.err, conn.Flush()))
	})
}

// firstLine keeps an error's cause and drops its consequences: one for each
// later message of the batch.
func firstLine(err error) error {
	if err == nil {
		return nil
	}
	line, _, _ := strings.Cut(err.Error(), "\n")
	if errno, ok := errors.AsType[unix.Errno](err); ok && strings.HasSuffix(line, errno.Error()) {
		return fmt.Errorf("the kernel answers: %w", errno)
	}
	return errors.New(line)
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
