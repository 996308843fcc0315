package migrate

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// manifestGuard names the admission policy that keeps a later manifest from undoing
// settings. No manifest applies over the DaemonSet that these commands leave.
const manifestGuard = "twill-keep-settings"

// access is what twill needs beside the DaemonSet, from its own manifest.
type access struct {
	// rights add to Flannel's, which stay as they are for the way back.
	rights []tree
	// admission is the admission policy, and its binding.
	admission []tree
}

func (t template) account() string { return cmp.Or(t.spec().text("serviceAccountName"), "default") }

// access fits the manifest's objects to the cluster's account and annotations.
func (c *cluster) access(account, annotationPrefix string) (a access) {
	for _, object := range shipped() {
		kind, metadata := object.text("kind"), object.at("metadata")
		if metadata.name() == manifestGuard {
			continue
		}
		if strings.HasPrefix(kind, "ClusterRole") {
			metadata["name"] = "twill"
		}
		c.shareRelease(metadata)
		switch kind {
		case "ClusterRoleBinding":
			object.at("roleRef")["name"] = metadata.name()
			fallthrough
		case "RoleBinding":
			object["subjects"] = []tree{{"kind": "ServiceAccount", "namespace": c.namespace, "name": account}}
			fallthrough
		case "ClusterRole", "Role":
			a.rights = append(a.rights, object)
		case "ValidatingAdmissionPolicy":
			spec, user := object.at("spec"), fmt.Sprintf("system:serviceaccount:%s:%s", c.namespace, account)
			spec.find("matchConditions", "name", "agent")["expression"] = "request.userInfo.username == " + strconv.Quote(user)
			spec.find("variables", "name", "prefix")["expression"] = strconv.Quote(annotationPrefix)
			spec.find("variables", "name", "prefixes")["expression"] = "[variables.prefix]"
			fallthrough
		case "ValidatingAdmissionPolicyBinding":
			a.admission = append(a.admission, object)
		}
	}
	return a
}

const releaseAnnotation = "meta.helm.sh/release-name"

// shareRelease lets a later `helm upgrade` to twill's chart adopt an object.
func (c *cluster) shareRelease(metadata tree) {
	if release := c.daemonSet.at("metadata", "annotations").text(releaseAnnotation); release != "" {
		metadata.ensure("labels")["app.kubernetes.io/managed-by"] = "Helm"
		metadata["annotations"] = tree{releaseAnnotation: release, "meta.helm.sh/release-namespace": c.namespace}
	}
}
