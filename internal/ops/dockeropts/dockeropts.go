// Package dockeropts turns subnet.env into the Docker daemon's options, in the
// format of Flannel's mk-docker-opts.sh.
package dockeropts

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"twill/subnet"
)

const optionPrefix = "DOCKER_OPT_"

var (
	variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)
	hostOptions  = regexp.MustCompile(`(^| )--(bip|mtu)=\S*`)
	// Between double quotes, a shell and systemd both take these escapes.
	escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, `$`, `\$`, "`", "\\`")
)

// A Format says which variables to write.
type Format struct {
	// Individual asks for a variable for each option, and Combined for one,
	// named Key, with them all. Neither means both.
	Individual, Combined bool
	Key                  string
	NoMasquerade         bool
}

// Render returns the file's content. The options that environ already holds,
// under Key or DOCKER_OPT_*, are kept, but for those that subnet.env decides.
func (f Format) Render(env subnet.Env, environ []string) ([]byte, error) {
	if !variableName.MatchString(f.Key) {
		return nil, fmt.Errorf("-k: %q cannot name a variable; use letters, digits and underscores", f.Key)
	}
	options, combined := map[string]string{}, ""
	for _, variable := range environ {
		switch name, value, _ := strings.Cut(variable, "="); {
		case value == "":
		case name == f.Key:
			combined = value
		case strings.HasPrefix(name, optionPrefix) && variableName.MatchString(name):
			options[name] = value
		}
	}
	if gateway := env.Gateways[subnet.IPv4]; gateway.IsValid() {
		options[optionPrefix+"BIP"] = "--bip=" + gateway.String()
	}
	options[optionPrefix+"MTU"] = fmt.Sprint("--mtu=", env.MTU)
	if !f.NoMasquerade {
		// Whichever of the two masquerades, the other must not.
		options[optionPrefix+"IPMASQ"] = fmt.Sprint("--ip-masq=", !env.Masquerade)
	}

	// systemd hands the last run's output to the next, and it must not pile up.
	combined = hostOptions.ReplaceAllString(combined, "")
	for _, option := range options {
		combined = strings.TrimSpace(strings.ReplaceAll(" "+combined+" ", " "+option+" ", " "))
	}
	if combined != "" {
		combined += " "
	}

	var text []byte
	for _, name := range slices.Sorted(maps.Keys(options)) {
		combined += " " + options[name]
		if f.Individual || !f.Combined {
			text = appendVariable(text, name, options[name])
		}
	}
	if f.Combined || !f.Individual {
		text = appendVariable(text, f.Key, combined)
	}
	return text, nil
}

func appendVariable(text []byte, name, value string) []byte {
	return fmt.Appendf(text, "%s=\"%s\"\n", name, escaper.Replace(value))
}
