package sandbox

import (
	"os"
	"os/exec"
	"testing"
)

// Missing reports that the machine lacks something which the test needs. That
// skips the test, except in CI, where it fails.
func Missing(t T, what string) {
	t.Helper()
	if test, ok := t.(testing.TB); ok && os.Getenv("CI") == "" {
		test.Skipf("needs %s", what)
	}
	t.Fatalf("needs %s", what)
}

// Tool returns the path of a program that the test needs, or calls Missing.
func Tool(t T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(t, name+" on PATH; see docs/development.md")
	}
	return path
}
