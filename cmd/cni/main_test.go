package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func goCommand(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", args[0], err, output)
	}
	return string(output)
}

// Every pod pays for the start-up of whatever the plugin links.
func TestImportsNothingHeavy(t *testing.T) {
	banned := []string{
		"k8s.io/", "sigs.k8s.io/", "go.etcd.io/", "google.golang.org/", "github.com/osrg/", "github.com/cilium/",
		"github.com/prometheus/", "go.opentelemetry.io/", "net/http", "crypto/tls",
		// These compile regular expressions as they start.
		"github.com/joho/godotenv", "github.com/containernetworking/cni/pkg/utils",
	}
	packages := goCommand(t, "list", "-deps", ".")
	if !strings.Contains(packages, "twill/internal/cni/bridge\n") {
		t.Fatalf("these are not the plugin's packages:\n%s", packages)
	}
	for name := range strings.FieldsSeq(packages) {
		for _, prefix := range banned {
			if strings.HasPrefix(name, prefix) {
				t.Errorf("the plugin imports %s", name)
			}
		}
	}
}

func TestSize(t *testing.T) {
	const limit = 8_000_000
	path := filepath.Join(t.TempDir(), "twill-cni")
	goCommand(t, "build", "-trimpath", "-ldflags=-s -w", "-o", path, ".")
	info, err := os.Stat(path)
	if err != nil {
		t.Fatal(err)
	}
	if info.Size() >= limit {
		t.Errorf("the plugin takes %d bytes, and must stay under %d", info.Size(), limit)
	}
}
