package kube

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"

	"twill/internal/kubeapi"
)

// Release takes the lease off a Node, with the condition that says that its
// network is up, and names each thing. With dryRun it only names them.
func Release(ctx context.Context, client *kubeapi.Client, prefixFlag, name string, dryRun bool) ([]string, error) {
	prefix, err := AnnotationPrefix(prefixFlag)
	if err != nil {
		return nil, err
	}
	path := "/api/v1/nodes/" + url.PathEscape(name)
	object, err := client.Get(ctx, path)
	if kubeapi.StatusCode(err) == http.StatusNotFound {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	written := []string{prefix + managedKey, prefix + backendKey, prefix + offersKey}
	for _, keys := range familyKeys {
		written = append(written, prefix+keys.data, prefix+keys.publicIP)
	}
	var found []string
	var patch nodePatch
	patch.Metadata.UID, patch.Metadata.Annotations = object.UID(), map[string]*string{}
	for key := range object.Annotations() {
		if slices.Contains(written, string(key)) {
			found = append(found, "annotation "+string(key)+" of the Node "+name)
			patch.Metadata.Annotations[string(key)] = nil
		}
	}
	for condition := range object.Status().All(statusConditions) {
		if condition.Is(conditionType, networkUnavailable) && condition.Is(conditionReason, ownReason) {
			found = append(found, "condition "+networkUnavailable+" of the Node "+name)
			patch.Status.Conditions = []map[string]string{{"type": networkUnavailable, "$patch": "delete"}}
		}
	}
	if dryRun || len(found) == 0 {
		return found, nil
	}
	text, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	return found, client.Patch(ctx, path+"/status", text)
}
