//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"text/template"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"twill/internal/lab"
)

const (
	flannelImage = "localhost/flannel:v0.28.9"
	// referencePlugins does what a node's installer would have done for Flannel.
	referencePlugins = `      initContainers:
        - name: reference-plugins
          image: ` + flannelImage + `
          command: [sh, -c, "[ -e /opt/cni/bin/bridge ] || cp /plugins/* /opt/cni/bin"]
          volumeMounts: [{name: cni-plugin, mountPath: /opt/cni/bin}]
`
)

// TestTakeover goes from the real Flannel to twill and back, under a ping.
func TestTakeover(t *testing.T) {
	lab.NeedFlannel(t)
	if *kubeconfig != "" {
		t.Skip("it needs machines of its own")
	}
	c := startMachines(t, setup{archives: []string{writeFlannelImage(t)}})
	c.explainFailure(t)
	c.installFlannel(t)
	c.startProbes(t)
	podToPod(t, c)
	a, b := c.pair(t)

	for _, args := range [][]string{{"--image", imageName(t)}, {"--back"}} {
		a.pingThrough(t, b, func() { c.twill(t, append([]string{"migrate"}, args...)...) })
		c.awaitAgents(t)
		if nowA, nowB := c.pair(t); nowA != a || nowB != b {
			t.Fatalf("the probes were %v and %v, and are %v and %v", a, b, nowA, nowB)
		}
		throughHostPort(t, c)
		egress(t, c)
	}
}

func (c *cluster) installFlannel(t *testing.T) {
	t.Helper()
	var manifest strings.Builder
	must(t, template.Must(template.ParseFiles("../migrate/testdata/flannel.yaml")).Execute(&manifest, struct {
		NetConf string
		Chart   bool
	}{NetConf: `{"Network": "` + podNetwork + `", "Backend": {"Type": "vxlan"}}`}))
	path := filepath.Join(t.TempDir(), "flannel.yaml")
	must(t, os.WriteFile(path, []byte(strings.Replace(manifest.String(), "      initContainers:\n", referencePlugins, 1)), 0o600))
	c.kubectl(t, "apply", "--filename", path)
	c.awaitAgents(t)
}

// writeFlannelImage lays Flannel's binaries over twill's image, which has the
// shell and the iptables that they need.
func writeFlannelImage(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	run(t, "sh", "-ec", `cd "$0"; mkdir -p opt/bin usr/bin plugins; ln -s busybox usr/bin/cp; cp "$1/flanneld" opt/bin; cp "$1/flannel" .
		cp "$1/bridge" "$1/host-local" "$1/portmap" /usr/lib/cni/loopback plugins; tar -cf layer.tar opt usr plugins flannel`, dir, lab.PeerBinary(""))
	layer, err := tarball.LayerFromFile(filepath.Join(dir, "layer.tar"), tarball.WithCompressedCaching)
	must(t, err)
	twill, err := tarball.ImageFromPath(filepath.Join(*dist, "twill-image-amd64.tar"), nil)
	must(t, err)
	flannel, err := mutate.AppendLayers(twill, layer)
	must(t, err)
	path := filepath.Join(dir, "flannel.tar")
	must(t, tarball.WriteToFile(path, name.MustParseReference(flannelImage), flannel))
	return path
}
