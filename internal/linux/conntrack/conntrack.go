// Package conntrack reads and changes the kernel's table of connections.
//
// It speaks ctnetlink itself, because the libraries hold a whole dump in memory,
// and cannot clear a TCP flag without also writing the state. A dump here takes
// the same memory at any size, and the package links nothing but x/sys.
package conntrack

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// ErrNotFound says that the table has no such entry, or no longer has.
var ErrNotFound = unix.ENOENT

// A Conn is a connection to the table of the network namespace that it was
// opened in. It belongs to one goroutine at a time.
type Conn struct {
	// Dumps have a socket of their own, so that entries can be changed during one.
	requests, dumps *socket
	// abandoned says that dumps is still in the middle of one.
	abandoned bool
}

// Open connects to the table.
func Open() (*Conn, error) {
	requests, err := openSocket()
	if err != nil {
		return nil, explain("open", err)
	}
	dumps, err := openSocket()
	if err != nil {
		return nil, explain("open", errors.Join(err, requests.close()))
	}
	return &Conn{requests: requests, dumps: dumps}, nil
}

// Close ends the connection.
func (c *Conn) Close() error { return errors.Join(c.requests.close(), c.dumps.close()) }

// Get finds an entry by either of its tuples, or returns ErrNotFound.
func (c *Conn) Get(t Tuple) (found Entry, err error) {
	err = c.requests.exchange(context.Background(), messageFor(opGet, t), func(e Entry) error { found = e; return nil })
	return found, explain("look up an entry of", err)
}

// Update changes the entry that has a tuple, or returns ErrNotFound.
func (c *Conn) Update(t Tuple, update Update) error {
	request := messageFor(opUpdate, t)
	update.encode(&request)
	return explain("change an entry of", c.requests.exchange(context.Background(), request, nil))
}

// Delete removes an entry, unless it has ended already. A later connection with
// the same tuples stays, if the entry has its ID.
func (c *Conn) Delete(e Entry) error {
	request := messageFor(opDelete, e.Original)
	if e.ID != 0 {
		request.uint32(attrID, e.ID)
	}
	if err := c.requests.exchange(context.Background(), request, nil); !errors.Is(err, ErrNotFound) {
		return explain("delete an entry of", err)
	}
	return nil
}

// Each streams the entries that a filter selects, until visit fails or ctx ends.
// Visit may call Get, Update and Delete. An entry that begins meanwhile may be
// left out, and one may come twice.
//
// Whatever the filter, the kernel walks the entries of every namespace, so one
// dump with a wide filter is quicker than many with narrow ones.
func (c *Conn) Each(ctx context.Context, filter Filter, visit func(Entry) error) error {
	// A socket takes no second dump until the first has been read to its end.
	for c.abandoned {
		_, _, err := unix.Recvfrom(c.dumps.fd, c.dumps.buffer, unix.MSG_DONTWAIT)
		c.abandoned = err == nil
	}
	request := newMessage(opGet, unix.NLM_F_DUMP, filter.Family)
	filter.encode(&request)
	var visitErr error
	err := c.dumps.exchange(ctx, request, func(e Entry) error {
		if filter.matches(&e) {
			visitErr = visit(e)
		}
		return visitErr
	})
	if c.abandoned = err != nil; visitErr != nil {
		return visitErr
	}
	return explain("list", err)
}

// DeleteFunc deletes the entries that a filter selects and for which stale
// returns true. It opens a connection for just that.
func DeleteFunc(ctx context.Context, filter Filter, stale func(Entry) bool) error {
	c, err := Open()
	if err != nil {
		return err
	}
	err = c.Each(ctx, filter, func(e Entry) error {
		if stale(e) {
			return c.Delete(e)
		}
		return nil
	})
	return errors.Join(err, c.Close())
}

func explain(action string, err error) error {
	switch {
	case err == nil || errors.Is(err, ErrNotFound):
		return err
	case errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT):
		return fmt.Errorf("%s the conntrack table: %w; check that the kernel has the module nf_conntrack_netlink", action, err)
	default:
		return fmt.Errorf("%s the conntrack table: %w", action, err)
	}
}
