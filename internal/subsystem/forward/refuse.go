package forward

import (
	"context"
	"fmt"
	"os"
	"time"

	"twill/internal/backoff"
	"twill/internal/flannel"
	"twill/internal/subsystem"
	"twill/subnet"
)

// flannelTimeout is how long a Flannel that has just started gets to write its rules.
const flannelTimeout = 30 * time.Second

// Refuse waits until Flannel's rules do the work of twill's, its masquerading
// included. Its pod can be ready before it has written them.
func (*Forward) Refuse(ctx context.Context, removal *subsystem.Removal) error {
	if !removal.ToFlannel {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, flannelTimeout)
	defer cancel()
	err := backoff.Retry(ctx, backoff.Backoff{Max: 400 * time.Millisecond}, 0, func() error {
		text, err := os.ReadFile(removal.SubnetFile)
		if err != nil {
			return err
		}
		env, err := subnet.ParseEnv(text)
		if err != nil {
			return fmt.Errorf("%s: %w", removal.SubnetFile, err)
		}
		opened, err := opened(removal.Nftables)
		if err != nil {
			return err
		}
		return flannel.HasTakenOver(removal.Nftables, env, opened)
	})
	if err != nil {
		return fmt.Errorf("%w; check that Flannel runs on this node, or pass --force", err)
	}
	return nil
}
