package wireguard

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/atomicfile"
	"twill/subnet"
)

const (
	// flannelKeyPath is where Flannel keeps its key, until the next reboot.
	flannelKeyPath = "/run/flannel/wgkey"
	// maxKeyFile is far more than a key's 44 characters.
	maxKeyFile = 1024
)

// errNotAKey never quotes the text, which may be a secret.
var errNotAKey = errors.New("not a WireGuard key, which is 32 bytes in base64")

func parseKey(text string) (wgtypes.Key, error) {
	key, err := wgtypes.ParseKey(strings.TrimSpace(text))
	if err != nil || key == (wgtypes.Key{}) {
		return wgtypes.Key{}, errNotAKey
	}
	return key, nil
}

// keyFile is in the state folder.
const keyFile = "wgkey"

func keyPath(stateDir string) string {
	return cmp.Or(os.Getenv("WIREGUARD_KEY_FILE"), filepath.Join(stateDir, keyFile))
}

// nodeKey is the node's key pair, and the file in which it outlives a reboot.
type nodeKey struct {
	path            string
	private, public wgtypes.Key
	loaded, saved   bool
}

// load finds the key in its file, else inherits one, else makes one. It writes nothing.
func (k *nodeKey) load() error {
	if k.loaded {
		return nil
	}
	private, err := readKeyFile(k.path)
	k.saved = err == nil
	if errors.Is(err, fs.ErrNotExist) {
		private, err = inheritKey()
	}
	if err != nil {
		return fmt.Errorf("reading the node's private key from %s: %w; restore the file, or delete it to have it made again", k.path, err)
	}
	k.private, k.public, k.loaded = private, private.PublicKey(), true
	return nil
}

// inheritKey returns the key by which peers already know the node, or else a new one.
func inheritKey() (wgtypes.Key, error) {
	for _, name := range slices.Concat(deviceNames[:], interimNames[:]) {
		if live, err := readDevice(name); err == nil && live.PrivateKey != (wgtypes.Key{}) {
			return live.PrivateKey, nil
		}
	}
	if key, err := readKeyFile(flannelKeyPath); err == nil {
		return key, nil
	}
	return wgtypes.GeneratePrivateKey()
}

func readKeyFile(path string) (wgtypes.Key, error) {
	file, err := os.Open(path)
	if err != nil {
		return wgtypes.Key{}, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxKeyFile))
	if err != nil {
		return wgtypes.Key{}, err
	}
	return parseKey(string(subnet.TrimByteOrderMark(text)))
}

// save writes a key that did not come from the file, in the form that Flannel reads.
func (k *nodeKey) save() error {
	if k.saved {
		return nil
	}
	if err := atomicfile.Write(k.path, []byte(k.private.String()), 0o400); err != nil {
		return fmt.Errorf("saving the node's private key: %w; make %s writable, or set WIREGUARD_KEY_FILE", err, filepath.Dir(k.path))
	}
	k.saved = true
	return nil
}
