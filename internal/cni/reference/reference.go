// Package reference removes the firewall rules that the reference plugins
// (portmap, and bridge's ipMasq and macspoofchk) made for a pod, so that those
// of a pod from before twill end with it.
package reference

import (
	"context"
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"
	"os/exec"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"

	"twill/internal/cnistate"
)

// RemoveRules removes the attachments' rules from iptables and nftables.
func RemoveRules(ids ...cnistate.ID) error {
	chains := map[string]bool{}
	for _, id := range ids {
		for _, prefix := range []string{"CNI-", "CNI-DN-", "CNI-SN-"} {
			const chainNameLen = 28
			chains[(prefix + digest(id.Network+id.Container))[:chainNameLen]] = true
		}
	}
	err := errors.Join(removeChains("iptables", chains), removeChains("ip6tables", chains), removeFromNFTables(ids))
	if err != nil {
		return fmt.Errorf("remove the rules that the reference plugins made: %w", err)
	}
	return nil
}

func digest(text string) string {
	sum := sha512.Sum512([]byte(text))
	return hex.EncodeToString(sum[:])
}

// removeChains deletes chains of the nat table, and the rules that jump to them.
// It runs the program that the reference plugins would find, legacy or not.
func removeChains(program string, chains map[string]bool) error {
	ctx := context.Background()
	listing, listErr := exec.CommandContext(ctx, program, "--wait", "-t", "nat", "-S").Output()
	var jumps, deletions string
	for line := range strings.Lines(string(listing)) {
		words := strings.Fields(line)
		if len(words) < 2 || !chains[words[len(words)-1]] {
			continue
		}
		switch {
		case words[0] == "-N":
			deletions += fmt.Sprintf("-F %[1]s\n-X %[1]s\n", words[1])
		case words[0] == "-A" && words[len(words)-2] == "-j":
			jumps += "-D" + strings.TrimPrefix(line, "-A")
		}
	}
	// Where the program is missing or has no nat table, the reference plugins used nftables.
	if usable := listErr == nil; !usable || deletions == "" {
		return nil
	}
	restore := exec.CommandContext(ctx, program+"-restore", "--wait", "--noflush")
	restore.Stdin = strings.NewReader("*nat\n" + jumps + deletions + "COMMIT\n")
	if output, err := restore.CombinedOutput(); err != nil {
		return fmt.Errorf("%s-restore: %w: %s", program, err, strings.TrimSpace(string(output)))
	}
	return nil
}

// A place is a table in which a reference plugin marks a pod's rules with a comment.
type place struct {
	family nftables.TableFamily
	table  string
}

// marks returns how to tell an attachment's rules by their comments, or nil for
// a table that is not the reference plugins'.
func (p place) marks(id cnistate.ID) func(comment string) bool {
	switch p {
	case place{nftables.TableFamilyIPv4, "cni_hostport"}, place{nftables.TableFamilyIPv6, "cni_hostport"}:
		return func(comment string) bool { return comment == id.Container }
	case place{nftables.TableFamilyINet, "cni_plugins_masquerade"}:
		prefix := digest(id.Network)[:16] + "-" + digest(id.IfName + ":" + id.Container)[:16]
		return func(comment string) bool { return strings.HasPrefix(comment, prefix) }
	case place{nftables.TableFamilyBridge, "nat"}:
		return func(comment string) bool { return comment == "macspoofchk-"+id.Container+"-"+id.IfName }
	}
	return nil
}

func removeFromNFTables(ids []cnistate.ID) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return err
	}
	defer func() { _ = conn.CloseLasting() }()
	chains, listErr := conn.ListChains()
	if hasNFTables := listErr == nil; !hasNFTables {
		return nil
	}
	for _, id := range ids {
		if err := queueRemoval(conn, chains, id); err != nil {
			return err
		}
		if err := conn.Flush(); err != nil {
			return err
		}
	}
	return nil
}

func queueRemoval(conn *nftables.Conn, chains []*nftables.Chain, id cnistate.ID) error {
	var owned []*nftables.Chain
	for _, chain := range chains {
		marked := place{chain.Table.Family, chain.Table.Name}.marks(id)
		if marked == nil {
			continue
		}
		if strings.TrimSuffix(chain.Name, "-mac") == "cni-br-iface-"+id.Container+"-"+id.IfName {
			conn.FlushChain(chain)
			owned = append(owned, chain)
			continue
		}
		rules, err := conn.GetRules(chain.Table, chain)
		if err != nil {
			return err
		}
		for _, rule := range rules {
			if comment, _ := userdata.GetString(rule.UserData, userdata.TypeComment); marked(comment) {
				if err := conn.DelRule(rule); err != nil {
					return err
				}
			}
		}
	}
	for _, chain := range owned {
		conn.DelChain(chain)
	}
	return nil
}
