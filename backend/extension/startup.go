package extension

import (
	"context"
	"fmt"
	"time"

	"github.com/avast/retry-go/v4"
)

const (
	firstRetry = 500 * time.Millisecond
	lastRetry  = 30 * time.Second
)

// persist tries until it succeeds or ctx ends, at most attempts times unless that is zero.
func persist(ctx context.Context, attempts uint, try func() error) error {
	return retry.Do(try, retry.Context(ctx), retry.Attempts(attempts), retry.Delay(firstRetry), retry.MaxDelay(lastRetry), retry.LastErrorOnly(true))
}

// runPreStartup returns once the node has its data to publish, or ctx has ended.
func (e *extension) runPreStartup(ctx context.Context, wake func()) error {
	return persist(ctx, 0, func() error {
		defer wake()
		printed, err := e.preStartup.run(ctx, nil, subject{})
		if err == nil && printed.truncated {
			err = fmt.Errorf("Backend.PreStartupCommand printed more than %d bytes; print only what peers need", maxOutput)
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.preErr = err; err == nil {
			e.data = printed.String()
		}
		return err
	})
}

// runPostStartup returns once the command has seen the node as it is, or ctx has ended.
func (e *extension) runPostStartup(ctx context.Context, wake func()) error {
	return persist(ctx, 0, func() error {
		e.mu.Lock()
		node, networks, upToDate := e.wanted, e.networks, e.wanted == e.configured
		e.mu.Unlock()
		var err error
		if !upToDate {
			defer wake()
			_, err = e.postStartup.run(ctx, networks, node)
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.postErr = err; err != nil || upToDate {
			return err
		}
		e.configured = node
		if e.postStartup.script != "" {
			// The command may have made its device anew, without the peers.
			for key, p := range e.peers {
				p.fresh, e.due[key] = false, true
			}
		}
		return nil
	})
}
