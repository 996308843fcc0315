package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
)

const (
	defaultMirror = "http://deb.debian.org"
	release       = "trixie"
	keyring       = "/usr/share/keyrings/debian-archive-keyring.gpg"
)

// applets are the commands of BusyBox that get a name on the PATH, for the
// extension backend's scripts and for looking around a node.
const applets = `arp arping ash awk base64 basename brctl cat chmod cp cut date dirname echo env expr false find grep head
	hostname ifconfig ip ipcalc kill ln logger ls md5sum mkdir mktemp mv nc nslookup od ping ping6 printf ps readlink rm route
	sed seq sh sha256sum sleep sort sysctl tail tee test timeout touch tr traceroute true uname uniq wc wget which xargs`

// swanctlConfig leads swanctl to the agent's charon, and spares it the plugins that the image lacks.
const swanctlConfig = `swanctl {
	load = nonce
	socket = unix:///run/flannel/twill/charon.vici
}
`

// unused matches what nothing in the image reads. Copyright files stay.
var unused = regexp.MustCompile(`/gconv/|/libmvec|/lib(arpt|ebt)_|^usr/sbin/(arp|eb)tables|-apply$|/ipsec/(xfrmi|_updown)$|bin/(arpd|ss|routel|wg-quick)$|^usr/include/|^usr/share/(man|lintian|bash-completion)/`)

// debianFiles returns iptables, BusyBox, the libraries that they need, and the
// public certificate authorities; with ipsec, the other programs of Flannel's image too.
// No maintainer script runs, so it adds the links that those would have made.
func debianFiles(mirror, arch string, ipsec bool) (tree, error) {
	dir, err := os.MkdirTemp("", "mkimage")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	// Only the scripts and services of the second list need its dependencies.
	whole, alone := []string{"iptables", "busybox"}, []string{"ca-certificates"}
	if ipsec {
		whole = append(whole, "strongswan-libcharon", "strongswan-swanctl", "libstrongswan-standard-plugins",
			"nftables", "wireguard-tools", "libbpf1", "libcap2", "libselinux1")
		alone = append(alone, "strongswan-charon", "iproute2")
	}
	packages, err := download(dir, mirror, arch, whole, alone)
	if err != nil {
		return nil, fmt.Errorf("%w\nthe image needs apt-get and a current debian-archive-keyring, as Debian and Ubuntu have", err)
	}

	files := tree{
		"bin":            {link: "usr/bin"},
		"sbin":           {link: "usr/sbin"},
		"lib":            {link: "usr/lib"},
		"var/run":        {link: "/run"},
		"etc/ssl/certs":  {link: "/usr/share/ca-certificates/mozilla"},
		"etc/passwd":     {content: []byte("root:x:0:0:root:/:/bin/sh\n"), mode: 0o644},
		"etc/group":      {content: []byte("root:x:0:\n"), mode: 0o644},
		"etc/os-release": {content: []byte("ID=debian\nVERSION_ID=13\nVERSION_CODENAME=" + release + "\n"), mode: 0o644},
		"run/":           {mode: 0o755},
		"tmp/":           {mode: 0o1777},
	}
	if arch == "amd64" {
		files["lib64"] = file{link: "usr/lib64"}
	}
	if ipsec {
		// charon must write this file, and the root is read-only.
		files["run/charon.pid"] = file{link: "/dev/null"}
		files["etc/strongswan.d/twill.conf"] = file{content: []byte(swanctlConfig), mode: 0o644}
	}
	for applet := range strings.FieldsSeq(applets) {
		files["usr/bin/"+applet] = file{link: "busybox"}
	}
	for _, command := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			files["usr/sbin/"+command+suffix] = file{link: "xtables-nft-multi"}
		}
	}
	for _, deb := range packages {
		if err := unpack(deb, files); err != nil {
			return nil, fmt.Errorf("unpack %s: %w", filepath.Base(deb), err)
		}
	}
	return files, nil
}

// download has apt fetch and verify the packages. Its state is all in dir, so
// only the machine's proxy settings count, and the machine is left unchanged.
func download(dir, mirror, arch string, whole, alone []string) ([]string, error) {
	sources := fmt.Sprintf(`
deb [signed-by=%[1]s] %[2]s/debian %[3]s main
deb [signed-by=%[1]s] %[2]s/debian-security %[3]s-security main
`, keyring, mirror, release)
	config := fmt.Sprintf(`
#clear APT::Update;
#clear APT::Architectures;
#clear Acquire::IndexTargets::deb::DEP-11;
APT { Architecture %[1]q; Architectures { %[1]q; }; Default-Release ""; Install-Recommends false; Update::Error-Mode any; };
Acquire { Languages none; Retries 3; };
Dir { State %[2]q; State::status "/dev/null"; Cache %[2]q; Cache::archives %[2]q; };
Dir::Etc { SourceList "%[2]s/sources.list"; SourceParts "/dev/null"; Preferences "/dev/null"; PreferencesParts "/dev/null"; };
Debug::NoLocking true;
`, arch, dir)
	err := errors.Join(
		os.WriteFile(filepath.Join(dir, "sources.list"), []byte(sources), 0o600),
		os.WriteFile(filepath.Join(dir, "apt.conf"), []byte(config), 0o600),
		os.MkdirAll(filepath.Join(dir, "lists/partial"), 0o700),
		os.MkdirAll(filepath.Join(dir, "partial"), 0o700),
	)
	if err != nil {
		return nil, err
	}
	for _, args := range [][]string{
		{"update"},
		append([]string{"install", "--download-only"}, whole...),
		append([]string{"download"}, alone...),
	} {
		if _, err := output(dir, "apt-get", append([]string{"--config-file=apt.conf", "--yes", "--quiet"}, args...)...); err != nil {
			return nil, err
		}
	}
	return filepath.Glob(filepath.Join(dir, "*.deb"))
}

// unpack adds a package's files, and its control file where scanners look for
// what an image holds.
func unpack(deb string, files tree) error {
	control, err := output("", "dpkg-deb", "--field", deb)
	if err != nil {
		return err
	}
	name, _, _ := strings.Cut(filepath.Base(deb), "_")
	files["var/lib/dpkg/status.d/"+name] = file{content: control, mode: 0o644}

	packed, err := output("", "dpkg-deb", "--fsys-tarfile", deb)
	if err != nil {
		return err
	}
	archive := tar.NewReader(bytes.NewReader(packed))
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		name := path.Clean(header.Name)
		isManual := strings.HasPrefix(name, "usr/share/doc/") && header.Typeflag == tar.TypeReg && path.Base(name) != "copyright"
		switch {
		case header.Typeflag == tar.TypeDir || isManual || unused.MatchString(name):
		case header.Typeflag == tar.TypeLink:
			files[name] = file{link: path.Join("/", header.Linkname)}
		default:
			content, err := io.ReadAll(archive)
			if err != nil {
				return err
			}
			files[name] = file{content: content, mode: header.Mode, link: header.Linkname}
		}
	}
}

func output(dir, program string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}
