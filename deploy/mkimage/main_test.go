//go:build e2e

package main

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"errors"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// The end-to-end suite runs the archive of one architecture. This shows that
// what is pushed is the same image, and that each architecture's is whole.
func TestPushedImagesAreWholeAndMatchTheirArchives(t *testing.T) {
	t.Run("default", func(t *testing.T) { checkImage(t, false, "") })
	t.Run("ipsec", func(t *testing.T) { checkImage(t, true, "-ipsec") })
}

func checkImage(t *testing.T, ipsec bool, suffix string) {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	dir := t.TempDir()
	b := build{
		image: server.Listener.Addr().String() + "/twill:test", arches: []string{"amd64", "arm64"},
		binDir: dir, outDir: dir, mirror: defaultMirror, push: true, ipsec: ipsec,
	}
	for _, arch := range b.arches {
		must(t, os.CopyFS(filepath.Join(dir, "linux-"+arch), fstest.MapFS{"twill": {}, "twill-cni": {}}))
	}
	must(t, b.run())

	tag, err := name.NewTag(b.image + suffix)
	must(t, err)
	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		pushed, err := remote.Image(tag, remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch}))
		must(t, err)
		archived, err := tarball.ImageFromPath(filepath.Join(dir, "twill-image"+suffix+"-"+arch+".tar"), &tag)
		must(t, err)
		pushedID, err := pushed.ConfigName()
		must(t, err)
		if archivedID, err := archived.ConfigName(); err != nil || archivedID != pushedID {
			t.Errorf("%s: pushed %s, but archived %s (%v)", arch, pushedID, archivedID, err)
		}

		files := extract(t, pushed)
		for _, name := range []string{
			"opt/bin/flanneld", "bin/sh", "bin/ip", "etc/protocols",
			"sbin/iptables", "sbin/iptables-nft", "sbin/ip6tables-nft", "sbin/iptables-legacy", "sbin/ip6tables-legacy",
		} {
			if !files.has(name) {
				t.Errorf("%s: /%s is missing", arch, name)
			}
		}
		for _, name := range []string{"charon", "plugins/libstrongswan-vici.so", "plugins/libstrongswan-openssl.so", "plugins/libstrongswan-kernel-netlink.so"} {
			if files.has("lib/ipsec/"+name) != ipsec {
				t.Errorf("%s: /lib/ipsec/%s must be in the image for ipsec, and only there", arch, name)
			}
		}
		for _, name := range []string{"sbin/bridge", "bin/wg", "sbin/nft", "sbin/swanctl"} {
			if files.has(name) != ipsec {
				t.Errorf("%s: /%s must be in the second image, and only there", arch, name)
			}
		}
		if isBusyBox := files["usr/bin/ip"].link == "busybox"; isBusyBox == ipsec {
			t.Errorf("%s: ip must be iproute2's in the second image, and only there", arch)
		}
		for name, f := range files {
			if binary, err := elf.NewFile(bytes.NewReader(f.content)); err == nil {
				if binary.Machine != machine {
					t.Errorf("%s: /%s is for %s", arch, name, binary.Machine)
				}
				for _, needed := range dependencies(t, binary) {
					if !files.has(needed) && !files.has("lib/ipsec/"+path.Base(needed)) {
						t.Errorf("%s: /%s needs /%s", arch, name, needed)
					}
				}
			}
		}
	}
}

func TestImageNameNeedsARegistryAndATag(t *testing.T) {
	for _, image := range []string{"", "twill", "registry.example.com/twill", "Registry/Twill:v1"} {
		if err := (build{image: image}).run(); err == nil || !strings.Contains(err.Error(), "name it as in") {
			t.Errorf("%q: %v", image, err)
		}
	}
}

// dependencies returns the paths of a binary's loader and libraries.
func dependencies(t *testing.T, binary *elf.File) (paths []string) {
	t.Helper()
	libraries, err := binary.ImportedLibraries()
	must(t, err)
	dir := map[elf.Machine]string{elf.EM_X86_64: "lib/x86_64-linux-gnu", elf.EM_AARCH64: "lib/aarch64-linux-gnu"}[binary.Machine]
	for _, library := range libraries {
		paths = append(paths, path.Join(dir, library))
	}
	if section := binary.Section(".interp"); section != nil {
		loader, err := section.Data()
		must(t, err)
		paths = append(paths, strings.Trim(string(loader), "/\x00"))
	}
	return paths
}

func extract(t *testing.T, image v1.Image) tree {
	t.Helper()
	packed := mutate.Extract(image)
	defer packed.Close()
	files, archive := tree{}, tar.NewReader(packed)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		must(t, err)
		content, err := io.ReadAll(archive)
		must(t, err)
		files[path.Clean(header.Name)] = file{content: content, link: header.Linkname}
	}
}

// has reports whether name leads to a file, through any links on the way.
func (t tree) has(name string) bool {
	walked, parts := "", strings.Split(name, "/")
	for i, part := range parts {
		f, found := t[path.Join(walked, part)]
		if !found {
			return false
		}
		if f.link != "" {
			if path.IsAbs(f.link) {
				walked = ""
			}
			return t.has(path.Join("/", walked, f.link, path.Join(parts[i+1:]...))[1:])
		}
		walked = path.Join(walked, part)
	}
	return true
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
