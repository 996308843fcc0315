package enforcer

import (
	"errors"
	"os"
	"path/filepath"

	"twill/internal/cnistate/statefile"
	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy/ruleset"
)

// Remove takes away all that an Enforcer leaves on a node. It is harmless where there is none.
func Remove(conn *nft.Conn, stateDir string) error {
	return errors.Join(RemoveRules(conn), statefile.IgnoreAbsent(os.Remove(filepath.Join(stateDir, MemoryFile))))
}

// RemoveRules is Remove for the kernel alone.
func RemoveRules(conn *nft.Conn) error {
	return errors.Join(unguard(conn), conn.Delete(ruleset.InetTable), conn.Delete(ruleset.BridgeTable))
}
