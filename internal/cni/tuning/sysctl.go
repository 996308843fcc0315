package tuning

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"twill/internal/cni"
	"twill/internal/smallfile"
	"twill/subnet"
)

// allowlistPath, if it exists, holds a pattern on each line, one of which every key must match.
const allowlistPath = "/etc/cni/tuning/allowlist.conf"

// A sysctl is a key under /proc/sys/net, and its value.
type sysctl struct{ key, file, value string }

// sysctlValues refuses a key that is given twice, of which a map would keep the last.
type sysctlValues map[string]string

func (v *sysctlValues) UnmarshalJSON(text []byte) error {
	if err := json.Unmarshal(text, (*map[string]string)(v)); err != nil {
		return err
	}
	// The text is now known to be an object of strings, or null.
	tokens, seen := json.NewDecoder(bytes.NewReader(text)), map[json.Token]bool{}
	for _, _ = tokens.Token(); tokens.More(); _, _ = tokens.Token() {
		key, _ := tokens.Token()
		if seen[key] {
			return fmt.Errorf("sysctl %q is given twice; keep one", key)
		}
		seen[key] = true
	}
	return nil
}

// readSysctls checks the keys, and returns them in a fixed order.
func readSysctls(values map[string]string, ifName string) ([]sysctl, error) {
	allowed, err := readAllowlist()
	if err != nil {
		return nil, err
	}
	var sysctls []sysctl
	for _, key := range slices.Sorted(maps.Keys(values)) {
		// Dots and slashes both separate parts. A key with too many has a dot in an interface's
		// name, and is read as by sysctl(8).
		name := strings.ReplaceAll(key, ".", "/")
		dotted := strings.Count(name, "/") > strings.Count("net/ipv4/conf/eth0/key", "/")
		if dotted && strings.HasPrefix(key, "net/") {
			name = key
		} else if dotted {
			name = strings.NewReplacer(".", "/", "/", ".").Replace(key)
		}
		name = strings.Replace(name, "IFNAME", ifName, 1)
		if !strings.HasPrefix(name, "net/") || path.Clean(name) != name {
			return nil, cni.Invalid("sysctl", "%q is not under net, so it is not the pod's own to set", key)
		}
		if !allowed(key) {
			return nil, cni.Invalid("sysctl", "%q matches no line of %s", key, allowlistPath)
		}
		sysctls = append(sysctls, sysctl{key: key, file: "/proc/sys/" + name, value: values[key]})
	}
	return sysctls, nil
}

func readAllowlist() (allowed func(key string) bool, err error) {
	text, err := os.ReadFile(allowlistPath)
	if err != nil {
		return func(string) bool { return true }, smallfile.IgnoreAbsent(err)
	}
	var patterns []*regexp.Regexp
	for _, line := range strings.Fields(string(subnet.TrimByteOrderMark(text))) {
		pattern, err := regexp.Compile(line)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", allowlistPath, err)
		}
		patterns = append(patterns, pattern)
	}
	return func(key string) bool {
		return slices.ContainsFunc(patterns, func(p *regexp.Regexp) bool { return p.MatchString(key) })
	}, nil
}

func (s sysctl) set() error {
	if err := os.WriteFile(s.file, []byte(s.value), 0o600); err != nil {
		return cni.Invalid("sysctl", "cannot set %q to %q in the pod: %v", s.key, s.value, err)
	}
	return nil
}

func (s sysctl) verify() error {
	text, err := os.ReadFile(s.file)
	if err != nil {
		return err
	}
	// The kernel prints tabs between a value's numbers.
	if found := strings.Fields(string(text)); !slices.Equal(found, strings.Fields(s.value)) {
		return fmt.Errorf("the pod's %s is %q, not %q", s.key, strings.Join(found, " "), s.value)
	}
	return nil
}
