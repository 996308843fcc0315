package ruleset

import (
	"strings"

	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// longestPolicyName leaves room for suffixes in the kernel's 255 bytes.
const longestPolicyName = 180

func inFamily(name string, family subnet.Family) string {
	return name + [...]string{"-v4", "-v6"}[family]
}

// policyChain is like ingress/shop/allow-web, and the store adds a digest. The API
// server allows nothing but letters, digits, dots and dashes in both names.
func policyChain(p *policy.Policy, direction policy.Direction, v view) string {
	name := v.name(direction) + "/" + p.String()
	return name[:min(len(name), longestPolicyName)]
}

func profileChain(direction policy.Direction, v view) string { return v.name(direction) + "-profile" }

func tierChain(tier policy.Tier, direction policy.Direction, v view) string {
	return v.name(direction) + "-" + strings.ToLower(tier.String())
}

// memberSet holds each group's tag with each of its addresses, and namedPortSet the port as well.
func memberSet(family subnet.Family) string { return [...]string{"members-v4", "members-v6"}[family] }

func namedPortSet(family subnet.Family) string {
	return [...]string{"named-ports-v4", "named-ports-v6"}[family]
}

func filterChain(direction policy.Direction, v view) string { return "filter-" + v.name(direction) }
func denyChain(direction policy.Direction) string           { return "deny-" + direction.String() }

func podMap(direction policy.Direction, family subnet.Family, v view) string {
	return inFamily(v.name(direction)+"-pods", family)
}

func dropSet(direction policy.Direction, family subnet.Family) string {
	return inFamily(dropCounter(direction), family)
}

func dropCounter(direction policy.Direction) string { return direction.String() + "-drops" }
