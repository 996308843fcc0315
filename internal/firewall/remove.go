package firewall

import (
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
)

// Remove takes all that this package wrote out of the firewall, and names each
// thing. A dry run only names them. Stop the agent first, or it puts them back.
func Remove(conn *nft.Conn, dryRun bool) (found []string, err error) {
	exists, err := conn.Exists(Table)
	if exists {
		if found = append(found, "nftables table "+Table.String()); !dryRun {
			err = conn.Delete(Table)
		}
	}
	if err != nil {
		return found, err
	}
	err = eachProgram(conn, ownForward.table, ownForward.builtin, func(program *xtables.Program) error {
		return ownForward.remove(program, dryRun, func(thing string) { found = append(found, thing) })
	})
	return found, err
}
