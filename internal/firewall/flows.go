package firewall

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/ti-mo/conntrack"
	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/model"
)

// flowRepair forgets the connections that pods began while the table was
// missing. NAT is chosen once for each, so a UDP flow or a ping that left
// without masquerading would go unanswered for as long as it kept trying.
type flowRepair struct {
	task task
	// gap says that the table was away, or may have been.
	gap atomic.Bool
	// noticed is gap as of before this pass's commit, which closed it.
	noticed bool
}

func (r *flowRepair) watch(conn *nft.Conn) {
	exists, _ := conn.Exists(Table) // In doubt, look.
	r.gap.Store(!exists)
	conn.Subscribe(nft.Interest{Table: Table}, func(change nft.Change) {
		if change.Removed {
			r.gap.Store(true)
		}
	})
}

// notice is called before the table's commit, and sync after one that succeeded.
func (r *flowRepair) notice() { r.noticed = r.gap.Swap(false) || r.noticed }

func (r *flowRepair) sync(f *Firewall, pass *model.Pass) {
	r.task.due, r.noticed = r.task.due || r.noticed && f.options.Masquerade, false
	if r.task.ready() {
		p := plan{Options: f.options, config: pass.Config, node: pass.Node}
		r.task.start(f.tasks, func() error {
			if err := forgetUntranslated(p); err != nil {
				return fmt.Errorf("cannot reset those that began without masquerading: %w", err)
			}
			return nil
		})
	}
	f.journal.Report("connections", r.task.err)
}

func forgetUntranslated(p plan) error {
	conn, err := conntrack.Dial(nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	flows, err := conn.DumpFilter(conntrack.NewFilter().Status(0).StatusMask(uint32(conntrack.StatusSeenReply|conntrack.StatusSrcNAT)), nil)
	if err != nil {
		return err
	}
	for _, flow := range flows {
		// Kernels before 5.15 ignore the filter.
		if flow.Status.SeenReply() || flow.Status.SrcNAT() || !p.isEgress(flow.TupleOrig.IP.SourceAddress, flow.TupleReply.IP.SourceAddress) {
			continue
		}
		if err := conn.Delete(flow); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return nil
}
