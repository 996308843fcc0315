package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
)

// External is the plugin of this name on CNI_PATH.
//
// The CNI library's invoke package does this too, but it links OpenTelemetry
// and net/http, whose start-up every pod would pay for.
type External string

// Path finds the plugin's program.
func (e External) Path() (string, error) {
	if e == "" || strings.ContainsRune(string(e), filepath.Separator) {
		return "", Invalid("type", "%q is not the name of a plugin", string(e))
	}
	for _, dir := range filepath.SplitList(os.Getenv("CNI_PATH")) {
		path, err := filepath.Abs(filepath.Join(dir, string(e)))
		if err != nil {
			return "", err
		}
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			return path, nil
		}
	}
	return "", Invalid("type", "there is no plugin %q in %s; install it there", string(e), os.Getenv("CNI_PATH"))
}

func (e External) run(command string, call *Call) ([]byte, error) {
	path, err := e.Path()
	if err != nil {
		return nil, err
	}
	// The runtime owns the deadline: it kills this process.
	cmd := exec.CommandContext(context.Background(), path)
	cmd.Env = append(os.Environ(), "CNI_COMMAND="+command,
		"CNI_CONTAINERID="+call.Container, "CNI_IFNAME="+call.IfName, "CNI_NETNS="+call.Netns)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(call.Config), os.Stderr
	output, err := cmd.Output()
	if err == nil {
		return output, nil
	}
	if reported := new(types.Error); json.Unmarshal(output, reported) == nil && reported.Msg != "" {
		err = reported
	}
	return nil, fmt.Errorf("plugin %s: %w", e, err)
}

// Add implements Plugin.
func (e External) Add(call *Call) (*current.Result, error) {
	output, err := e.run(Add, call)
	if err != nil {
		return nil, err
	}
	result, err := parseResult(output, call.Version)
	if err != nil {
		return nil, decodingError("the result of plugin "+string(e), err)
	}
	return result, nil
}

func (e External) do(command string, call *Call) error {
	_, err := e.run(command, call)
	return err
}

// Del implements Plugin.
func (e External) Del(call *Call) error { return e.do(Del, call) }

// Check implements Plugin.
func (e External) Check(call *Call) error { return e.do(Check, call) }

// GC implements Plugin.
func (e External) GC(call *Call) error { return e.do(GC, call) }

// Status implements Plugin.
func (e External) Status(call *Call) error { return e.do(Status, call) }
