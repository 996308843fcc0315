package main

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// assemble stacks twill on Debian, so that an upgrade seldom fetches both.
func (b build) assemble(platform v1.Platform) (v1.Image, error) {
	twill, err := twillFiles(filepath.Join(b.binDir, "linux-"+platform.Architecture))
	if err != nil {
		return nil, err
	}
	debian, err := debianFiles(b.mirror, platform.Architecture, b.ipsec)
	if err != nil {
		return nil, err
	}
	image := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err = mutate.ConfigFile(image, &v1.ConfigFile{
		OS:           platform.OS,
		Architecture: platform.Architecture,
		RootFS:       v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/usr/bin/twill"},
			Env:        []string{"PATH=/usr/sbin:/usr/bin"},
			Labels: map[string]string{
				"org.opencontainers.image.title":   "twill",
				"org.opencontainers.image.version": b.version,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	for _, files := range []tree{debian, twill} {
		layer, err := files.layer()
		if err != nil {
			return nil, err
		}
		if image, err = mutate.AppendLayers(image, layer); err != nil {
			return nil, err
		}
	}
	return image, nil
}

func twillFiles(dir string) (tree, error) {
	files := tree{"opt/bin/flanneld": {link: "/usr/bin/twill"}}
	for _, binary := range []string{"twill", "twill-cni"} {
		content, err := os.ReadFile(filepath.Join(dir, binary))
		if err != nil {
			return nil, fmt.Errorf("%w; run `make build` first", err)
		}
		files["usr/bin/"+binary] = file{content: content, mode: 0o755}
	}
	return files, nil
}

// A tree holds files by path, with no leading slash. A path that ends in a
// slash is a directory; those above a file are implied.
type tree map[string]file

// A file is a symbolic link if it has a link.
type file struct {
	content []byte
	mode    int64
	link    string
}

// layer packs the tree in order, owned by root and with no times.
func (t tree) layer() (v1.Layer, error) {
	all := maps.Clone(t)
	for name := range t {
		for dir := path.Dir(strings.TrimSuffix(name, "/")); dir != "."; dir = path.Dir(dir) {
			all[dir+"/"] = file{mode: 0o755}
		}
	}
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		f := all[name]
		header := &tar.Header{Name: name, Mode: f.mode, Size: int64(len(f.content))}
		if f.link != "" {
			header.Typeflag, header.Linkname, header.Mode = tar.TypeSymlink, f.link, 0o777
		}
		if err := archive.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := archive.Write(f.content); err != nil {
			return nil, err
		}
	}
	if err := archive.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching, tarball.WithCompressionLevel(6))
}
