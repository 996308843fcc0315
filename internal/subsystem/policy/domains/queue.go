package domains

import (
	"context"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nfqueue"
)

// A servedQueue is the queue, with the job that serves it.
type servedQueue struct {
	stop context.CancelFunc
	// ended is done once the queue is closed, for a cause if it failed.
	ended context.Context
}

// setQueueOpen has the queue bound or closed by the time that it returns.
func (s *Subsystem) setQueueOpen(open bool) error {
	if q := s.queue; q != nil {
		if !open {
			q.stop()
			<-q.ended.Done()
		}
		if q.ended.Err() == nil {
			return nil
		}
		if s.queue = nil; open {
			return context.Cause(q.ended)
		}
	}
	if !open {
		return nil
	}
	queue, err := nfqueue.Open(queueNumber)
	if err != nil {
		return err
	}
	jobs, stop := s.env.Jobs.Child()
	ended, end := context.WithCancelCause(context.Background())
	serving := jobs.New()
	serving.Submit(func(ctx context.Context) error {
		end(queue.Run(ctx, s.serve))
		s.unsettled.Store(true)
		return nil
	})
	if !serving.Busy() {
		end(nil) // The agent is stopping, and runs no more jobs.
	}
	s.queue = &servedQueue{stop, ended}
	return nil
}

// serve lets an answer through even if its addresses could not be allowed: policy never filters DNS.
func (s *Subsystem) serve(packet nfqueue.Packet) bool {
	pass, err := s.inspect(packet)
	if packet.Hook != unix.NF_INET_PRE_ROUTING {
		s.env.Journal.Report(grantSubject, err)
	}
	return pass
}
