package uninstall

import (
	"context"
	"fmt"

	"twill/internal/linux/kernel"
	"twill/internal/ops/install"
	"twill/internal/subsystem/podbridge"
)

// attachedPods returns the reason not to uninstall while the node has pods.
func attachedPods() (refusal, err error) {
	_, ports, err := podbridge.Links()
	if len(ports) > 0 {
		refusal = fmt.Errorf("pods are attached to %s (%d), and would lose their network; drain the node first, or pass --force", kernel.PodBridge, len(ports))
	}
	return refusal, err
}

func (u *uninstaller) removeConflists(context.Context) ([]string, error) {
	return nil, install.RemoveConflists(u.removal)
}

// removePlugins must follow a removal that had no failure.
func (u *uninstaller) removePlugins() error {
	if !u.ToFlannel {
		install.RemovePlugins(u.removal)
	}
	return u.removal.Finish()
}
