package migrate

import (
	"context"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
)

// talosInventory lists what Talos 1.13 and later has applied, under keys of the
// form NAMESPACE_NAME_GROUP_KIND.
const talosInventory = "/api/v1/namespaces/kube-system/configmaps/talos-bootstrap-manifests-inventory"

// leaveTalosInventory takes Flannel's objects, which twill now uses, off that list. With
// Flannel off in Talos's configuration, `talosctl upgrade-k8s` would delete them.
func (c *cluster) leaveTalosInventory(ctx context.Context) error {
	inventory, err := get[tree](ctx, c.api, talosInventory)
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	dropped := tree{}
	for key := range inventory.at("data") {
		if parts := strings.Split(key, "_"); len(parts) > 1 && (parts[1] == c.name || parts[1] == configMapName || parts[1] == c.template().account()) {
			dropped[key] = nil
		}
	}
	if err := c.api.Patch(types.MergePatchType).AbsPath(talosInventory).Body(tree{"data": dropped}.bytes()).Do(ctx).Error(); err != nil {
		return fmt.Errorf("taking twill's objects off Talos's inventory: %w", err)
	}
	return nil
}
