// Mkimage builds twill's container image from its two binaries and a few Debian
// packages. It runs nothing of the target architecture, and needs no container
// engine, base image or privilege. The same inputs give the same digest.
package main

import (
	"flag"
	"fmt"
	"log"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

type build struct {
	image, version string
	arches         []string
	binDir, outDir string
	mirror         string
	push, ipsec    bool
}

func main() {
	log.SetFlags(0)
	var b build
	flag.StringVar(&b.image, "image", "", "the image's `name`, with its registry and tag")
	flag.StringVar(&b.version, "version", "", "the version to label it with")
	arches := flag.String("arches", "amd64 arm64", "the architectures, between spaces")
	flag.StringVar(&b.binDir, "bin", "bin", "the `folder` that holds linux-<arch>/twill and twill-cni")
	flag.StringVar(&b.outDir, "out", "dist", "the `folder` for twill-image-<arch>.tar")
	flag.StringVar(&b.mirror, "mirror", defaultMirror, "the `server` of /debian and /debian-security")
	flag.BoolVar(&b.push, "push", false, "also push it, with the logins of Docker or Podman")
	flag.BoolVar(&b.ipsec, "ipsec", false, "add strongSwan, iproute2, wg and nft, and -ipsec to the tag and the archives' names")
	flag.Parse()
	b.arches = strings.Fields(*arches)
	if err := b.run(); err != nil {
		log.Fatal("mkimage: ", err)
	}
}

func (b build) run() error {
	// A lax name would mean Docker Hub's "latest", which nobody asked for.
	tag, err := name.NewTag(b.image, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("image %q: %w; name it as in registry.example.com/twill:v1", b.image, err)
	}
	prefix := "twill-image-"
	if b.ipsec {
		tag, prefix = tag.Tag(tag.TagStr()+"-ipsec"), prefix+"ipsec-"
	}
	var index v1.ImageIndex = empty.Index
	for _, arch := range b.arches {
		platform := v1.Platform{OS: "linux", Architecture: arch}
		image, err := b.assemble(platform)
		if err != nil {
			return fmt.Errorf("%s: %w", platform, err)
		}
		path := filepath.Join(b.outDir, prefix+arch+".tar")
		if err := tarball.WriteToFile(path, tag, image); err != nil {
			return err
		}
		log.Printf("%s holds %s", path, tag)
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &platform}})
	}
	if !b.push {
		return nil
	}
	if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return fmt.Errorf("push %s: %w", tag, err)
	}
	log.Printf("pushed %s", tag)
	return nil
}
