// Package atomicfile replaces files in one step, so that neither a reader nor a
// crash sees part of one.
package atomicfile

import (
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// Write replaces a file, and makes its folder if need be. The folder is open to
// other users only if the file is.
func Write(path string, content []byte, mode fs.FileMode) error {
	dir, dirMode := filepath.Dir(path), fs.FileMode(0o700)
	if mode&0o004 != 0 {
		dirMode = 0o755
	}
	if err := os.MkdirAll(dir, dirMode); err != nil {
		return err
	}
	// Left to itself, the library would try the shared temporary folder first.
	return renameio.WriteFile(path, content, mode, renameio.WithTempDir(dir))
}
