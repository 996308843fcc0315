package main

import (
	"io"
	"strings"
	"testing"
)

func TestAMistakeInTheCommandLineIsExplained(t *testing.T) {
	for line, want := range map[string]string{
		"policy explian a b 80": "unknown command \"explian\"; the nearest is `twill policy explain`",
		"stauts":                "the nearest is `twill status`",
		"frobnicate":            "unknown command \"frobnicate\"; `twill --help` lists",
		"policy explain a":      "wrong number of arguments (1); usage: twill policy explain SOURCE DEST [PORT]",
		"doctor a":              "usage: twill doctor [SOURCE DEST [PORT]]",
		"status node1":          "usage: twill status",
		"status --jsno":         "the nearest is --json",
		"--masq":                "the nearest is --ip-masq",
		"status --verbose":      "unknown flag: --verbose; `twill status --help` lists",
		"status -o yaml":        "use json",
	} {
		root := rootCommand()
		root.SetArgs(strings.Fields(line))
		root.SetOut(io.Discard)
		if err := root.Execute(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("twill %s: got %v, want %q", line, err, want)
		}
	}
}
