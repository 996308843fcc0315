package policy

import (
	"strings"
	"unique"

	"twill/internal/kubeapi"
)

// decodeWorkload returns a pod's controller, like Deployment/web, or nothing. A
// ReplicaSet's or a Job's name shows its own controller, so neither needs a watch.
func decodeWorkload(object kubeapi.Object, labels Labels) string {
	const metaOwners, ownerKind, ownerName, ownerController = 13, 1, 3, 6
	for owner := range object.Meta().All(metaOwners) {
		// A static pod's owner is its Node.
		if owner.Int(ownerController) == 0 || owner.Is(ownerKind, "Node") {
			continue
		}
		kind, name := owner.Text(ownerKind), owner.Text(ownerName)
		dash := strings.LastIndexByte(name, '-')
		hash, _ := labels.get("pod-template-hash")
		switch suffix := name[dash+1:]; {
		case dash < 0:
		case kind == "ReplicaSet" && suffix == hash:
			kind, name = "Deployment", name[:dash]
		// A CronJob adds the time, in minutes.
		case kind == "Job" && len(suffix) == 8 && strings.Trim(suffix, "0123456789") == "":
			kind, name = "CronJob", name[:dash]
		}
		return unique.Make(kind + "/" + name).Value()
	}
	return ""
}
