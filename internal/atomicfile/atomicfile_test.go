package atomicfile

import (
	"os"
	"path/filepath"
	"testing"
)

func TestWriteTakesOverFromAKilledWriter(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, tempName), []byte("half of a longer file"), 0o444); err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(dir, "key")
	if err := Write(path, []byte("secret"), 0o400); err != nil {
		t.Fatal(err)
	}
	text, _ := os.ReadFile(path)
	files, _ := os.ReadDir(dir)
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o400 || string(text) != "secret" || len(files) != 1 {
		t.Errorf("got %q (%v, %v) among %v", text, info, err, files)
	}
}

func TestErrorNamesOnlyTheFile(t *testing.T) {
	t.Parallel()
	path := t.TempDir()
	if err, want := Write(path, nil, 0o600), "save "+path+": is a directory"; err == nil || err.Error() != want {
		t.Errorf("got %v, want %s", err, want)
	}
}
