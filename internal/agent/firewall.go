package agent

import (
	"sync"

	"twill/internal/firewall"
	"twill/internal/linux/nft"
)

// sharedNftables returns the process's one connection to nftables. The
// firewall stage runs its watcher, for the tables of every stage.
var sharedNftables = sync.OnceValues(nft.Open)

func (a *Agent) firewallStage() (stage, error) {
	conn, err := sharedNftables()
	if err != nil {
		return nil, err
	}
	return firewall.New(conn, firewall.Options{
		Masquerade:  a.options.Masquerade,
		RandomPorts: a.options.RandomPorts,
		OpenForward: a.options.OpenForward,
		Filter:      a.options.TunnelFilter,
	}, a.journal)
}
