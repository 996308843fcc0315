package ruleset

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// longestPolicyName leaves room for suffixes in the kernel's 255 bytes.
const longestPolicyName = 180

// digest stands for text in a name. It is long enough that no tenant can find
// another's twin.
func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:12])
}

func inFamily(name string, family subnet.Family) string {
	return name + [...]string{"-v4", "-v6"}[family]
}

// policyChain is like ingress/shop/allow-web. The API server allows nothing
// but letters, digits, dots and dashes in both names.
func policyChain(p *policy.Policy, direction policy.Direction) string {
	name := direction.String() + "/" + p.String()
	if len(name) > longestPolicyName {
		return name[:longestPolicyName] + "_" + digest(name)
	}
	return name
}

// profileChain names the chain that pods with the same policies share.
func profileChain(policies []*policy.Policy, direction policy.Direction) string {
	names := make([]string, len(policies))
	for i, p := range policies {
		names[i] = p.String()
	}
	return direction.String() + "-" + digest(strings.Join(names, " "))
}

func groupSet(group *policy.Group, family subnet.Family) string {
	if group.IsPort() {
		return inFamily("port-"+digest(group.Key), family)
	}
	return inFamily("peers-"+digest(group.Key), family)
}

func groupKey(group *policy.Group, family subnet.Family) nft.Field {
	if group.IsPort() {
		return nft.Concat(nft.Dest(family), nft.DestPort)
	}
	return nft.Dest(family)
}

func filterChain(direction policy.Direction) string { return "filter-" + direction.String() }
func denyChain(direction policy.Direction) string   { return "deny-" + direction.String() }

func podMap(direction policy.Direction, family subnet.Family) string {
	return inFamily(direction.String()+"-pods", family)
}

func dropSet(direction policy.Direction, family subnet.Family) string {
	return inFamily(dropCounter(direction), family)
}

func dropCounter(direction policy.Direction) string { return direction.String() + "-drops" }
