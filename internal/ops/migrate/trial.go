package migrate

import (
	"fmt"
	"strings"

	"twill/backend/extension"
	"twill/subnet"
)

// charon is only in the second image, and so marks it.
const charon = "/usr/lib/ipsec/charon"

// trial returns the spec of a pod that succeeds if the image can run a backend.
// AfterFlannel says that the configuration has run in Flannel's image.
func (t template) trial(config *subnet.Config, afterFlannel bool) tree {
	var script strings.Builder
	need := func(program, complaint string) {
		fmt.Fprintf(&script, "command -v %s >/dev/null || { echo %q | tee %s; exit 1; }\n", program, complaint, terminationLog)
	}
	switch config.BackendType {
	case "ipsec":
		need(charon, "the ipsec backend needs strongSwan, which this image lacks: add -ipsec to its tag")
	case "extension":
		if afterFlannel {
			need(charon, "the extension's commands may need iproute2, wg or nft, which Flannel's image has and this one lacks: add -ipsec to its tag")
		}
		for _, program := range extension.Programs(subnet.ReadKeys("Backend", config.BackendOptions)) {
			need(program, "the extension's commands run "+program+", which this image lacks: build an image with it on top of this one")
		}
	}
	spec := t.job("version")
	if script.Len() > 0 {
		spec.list("containers")[0]["command"] = []string{"sh", "-c", script.String() + `exec "$0" "$@"`, "twill"}
	}
	return spec
}
