package cni

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
	"golang.org/x/sys/unix"
)

// commands says what each command needs: the oldest version that has it, and its variables.
//
// The CNI library's skel package knows this too, but it compiles a regular expression and
// decodes the configuration twice more for every pod.
var commands = map[string]struct {
	since     string
	variables []string
}{
	Add:    {"0.1.0", []string{"CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME", "CNI_PATH"}},
	Del:    {"0.1.0", []string{"CNI_CONTAINERID", "CNI_IFNAME", "CNI_PATH"}},
	Check:  {"0.4.0", []string{"CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME", "CNI_PATH"}},
	GC:     {"1.1.0", []string{"CNI_PATH"}},
	Status: {"1.1.0", []string{"CNI_PATH"}},
}

// Serve answers the invocation in this process's environment and input. It
// exits with a failure if the plugin fails.
func Serve(plugin Plugin, about string) {
	var err error
	switch command := os.Getenv("CNI_COMMAND"); command {
	case "":
		fmt.Fprintf(os.Stderr, "%s\nCNI protocol versions supported: %s\n", about, strings.Join(version.All.SupportedVersions(), ", "))
	case "VERSION":
		err = version.All.Encode(os.Stdout)
	default:
		var call *Call
		if call, err = readCall(command); err == nil {
			err = call.run(plugin)
		}
	}
	if err != nil {
		_ = withCode(err).Print() // The exit status tells a runtime that reads nothing.
		os.Exit(1)
	}
}

func (c *Call) run(plugin Plugin) error {
	switch c.Command {
	case Add:
		result, err := plugin.Add(c)
		if err != nil {
			return err
		}
		return types.PrintResult(result, c.Version)
	case Del:
		return plugin.Del(c)
	case Check:
		if c.Previous == nil {
			return Invalid("prevResult", "missing; CHECK needs the result of this interface's ADD, so ADD it first")
		}
		return plugin.Check(c)
	case GC:
		return plugin.GC(c)
	default:
		return plugin.Status(c)
	}
}

func readCall(command string) (call *Call, err error) {
	needs, known := commands[command]
	if !known {
		return nil, Errorf(types.ErrInvalidEnvironmentVariables, "unknown CNI_COMMAND: %s", command)
	}
	if missing := slices.DeleteFunc(slices.Clone(needs.variables), func(name string) bool { return os.Getenv(name) != "" }); len(missing) > 0 {
		return nil, Errorf(types.ErrInvalidEnvironmentVariables, "required env variables [%s] missing", strings.Join(missing, ","))
	}
	call = &Call{Command: command, Netns: os.Getenv("CNI_NETNS"), Args: parseArgs(os.Getenv("CNI_ARGS"))}
	if command != GC && command != Status {
		call.Container, call.IfName = os.Getenv("CNI_CONTAINERID"), os.Getenv("CNI_IFNAME")
		if !IsName(call.Container) {
			return nil, Errorf(types.ErrInvalidEnvironmentVariables, "CNI_CONTAINERID %q: %s", call.Container, NameRule)
		}
		if !IsInterfaceName(call.IfName) {
			return nil, Errorf(types.ErrInvalidEnvironmentVariables, "CNI_IFNAME %q: %s", call.IfName, InterfaceNameRule)
		}
	}
	if call.Config, err = io.ReadAll(os.Stdin); err != nil {
		return nil, err
	}
	if err := call.readEnvelope(); err != nil {
		return nil, err
	}
	if !IsName(call.Network) {
		return nil, Invalid("name", "%q: %s", call.Network, NameRule)
	}
	// The versions are in order.
	versions := version.All.SupportedVersions()
	if versions = versions[slices.Index(versions, needs.since):]; !slices.Contains(versions, cmp.Or(call.Version, "0.1.0")) {
		return nil, Errorf(types.ErrIncompatibleCNIVersion, "incompatible CNI versions: the configuration is of %q, and %s needs one of %q", call.Version, command, versions)
	}
	return call, refuseOwnNamespace(call.Netns)
}

// What the specification and the kernel ask of names.
const (
	NameRule          = `use letters and digits, and after the first also "_", "." and "-"`
	InterfaceNameRule = `use 1 to 15 characters, without "/", ":" or spaces`
)

// IsName reports whether a text may name a network or a container.
func IsName(text string) bool {
	for i, r := range text {
		if alphanumeric := 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'; !alphanumeric && (i == 0 || !strings.ContainsRune("_.-", r)) {
			return false
		}
	}
	return text != ""
}

// IsInterfaceName reports whether a text may name a link.
func IsInterfaceName(text string) bool {
	forbidden := func(r rune) bool { return r == '/' || r == ':' || unicode.IsSpace(r) }
	return text != "" && text != "." && text != ".." && len(text) < unix.IFNAMSIZ && !strings.ContainsFunc(text, forbidden)
}

// refuseOwnNamespace keeps DEL from deleting the node's own interface.
func refuseOwnNamespace(netns string) error {
	if override := os.Getenv("CNI_NETNS_OVERRIDE"); strings.EqualFold(override, "true") || override == "1" {
		return nil
	}
	var pod, own unix.Stat_t
	if gone := unix.Stat(netns, &pod) != nil; gone {
		return nil
	}
	if err := unix.Stat("/proc/self/ns/net", &own); err != nil {
		return Errorf(types.ErrInvalidNetNS, "find the node's network namespace: %v", err)
	}
	if pod.Dev == own.Dev && pod.Ino == own.Ino {
		return Errorf(types.ErrInvalidNetNS, "CNI_NETNS %q is the node's own network namespace; name the pod's", netns)
	}
	return nil
}
